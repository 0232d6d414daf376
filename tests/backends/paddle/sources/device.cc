// "toy": a plug-in device in host memory. Its kernels run later, on another thread, and have
// faults that a test switches on. It has dot, dot_grad, scale, tanh and cos, in float32 only.
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <future>
#include <mutex>
#include <string>
#include <thread>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/capi/all.h"

namespace {

using phi::Context;
using phi::DenseTensor;

std::string fault;
int delay_ms = 0;
int launches = 0;
std::atomic<int> completed_count{0};
std::atomic<bool> is_blocked{false};

std::mutex queue_lock;
std::shared_future<void> last_queued;

template <class Work>
void enqueue(Work work) {
  std::lock_guard<std::mutex> hold(queue_lock);
  ++launches;
  auto task = [work, before = last_queued, ms = delay_ms]() mutable {
    if (before.valid()) before.wait();
    before = {};
    std::this_thread::sleep_for(std::chrono::milliseconds(ms));
    while (is_blocked) std::this_thread::yield();
    work();
    ++completed_count;
  };
  last_queued = std::async(std::launch::async, std::move(task));
}

C_Status finish_queue() {
  std::lock_guard<std::mutex> hold(queue_lock);
  if (last_queued.valid()) last_queued.wait();
  return C_SUCCESS;
}

// float16 and TF32 both keep 11 significant bits.
float shortened(float value) {
  int exponent;
  float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 2048) / 2048, exponent);
}

// From the last term to the first, which is not the CPU's order.
float row_dot(const float* x, const float* y, int64_t length) {
  const bool tf32 = fault == "tf32", half = fault == "half";
  float total = 0;
  for (int64_t k = length - 1; k >= (fault == "drops_a_term"); --k) {
    total += tf32 ? shortened(x[k]) * shortened(y[k]) : x[k] * y[k];
    if (half) total = shortened(total);
  }
  return total;
}

template <class T>
void Dot(const Context& context, const DenseTensor& x, const DenseTensor& y, DenseTensor* out) {
  const T *a = x.data<T>(), *b = y.data<T>();
  T* result = context.Alloc<T>(out);
  const int64_t length = x.dims().back(), rows = out->numel();
  const bool odd_launch = launches % 2;
  enqueue([=] {
    for (int64_t r = 0; r < rows; ++r) result[r] = row_dot(a + r * length, b + r * length, length);
    if (fault == "one_element") result[rows / 2] *= 1.001f;
    if (fault == "unrepeatable" && odd_launch) result[0] *= 1.01f;
    if (fault == "last_bit" && odd_launch) result[0] = std::nextafter(result[0], 0.0f);
  });
}

template <class T>
void DotGrad(const Context& context, const DenseTensor& x, const DenseTensor& y,
             const DenseTensor& dout, DenseTensor* dx, DenseTensor* dy) {
  const T *a = x.data<T>(), *b = y.data<T>(), *g = dout.data<T>();
  T* da = dx && dx->raw_data() ? context.Alloc<T>(dx) : nullptr;
  T* db = dy && dy->raw_data() ? context.Alloc<T>(dy) : nullptr;
  const int64_t length = x.dims().back(), size = x.numel();
  enqueue([=] {
    for (int64_t k = 0; k < size; ++k) {
      if (da) da[k] = g[k / length] * b[k];
      if (db) db[k] = g[k / length] * (fault == "backward" ? b[k] : a[k]);
    }
  });
}

void map(const Context& context, const DenseTensor& x, DenseTensor* out, float (*function)(float)) {
  const float* values = x.data<float>();
  float* result = context.Alloc<float>(out);
  enqueue([=, size = x.numel()] {
    for (int64_t k = 0; k < size; ++k) result[k] = function(values[k]);
  });
}

template <class T>
void Tanh(const Context& context, const DenseTensor& x, DenseTensor* out) {
  map(context, x, out, tanhf);
}

template <class T>
void Scale(const Context& context, const DenseTensor& x, const phi::Scalar& scale,
           const phi::Scalar& bias, bool bias_after_scale, DenseTensor* out) {
  const float* values = x.data<float>();
  float* result = context.Alloc<float>(out);
  const float factor = scale.to<float>(), added = bias.to<float>() * (bias_after_scale ? 1 : factor);
  enqueue([=, size = x.numel()] {
    for (int64_t k = 0; k < size; ++k) result[k] = values[k] * factor + added;
  });
}

// TOY_RELU_GAIN makes it wrong, in whichever process the device is loaded.
template <class T>
void Relu(const Context& context, const DenseTensor& x, DenseTensor* out) {
  map(context, x, out, [](float value) {
    static const char* gain = std::getenv("TOY_RELU_GAIN");
    return value > 0 ? value * (gain ? std::strtof(gain, nullptr) : 1) : 0;
  });
}

// The tests put this one on Paddle's black list.
template <class T>
void Cos(const Context& context, const DenseTensor& x, DenseTensor* out) {
  map(context, x, out, cosf);
}

C_Status copy(const C_Device, void* to, const void* from, size_t size) {
  finish_queue();
  std::memcpy(to, from, size);
  return C_SUCCESS;
}

}  // namespace

extern "C" void toy_configure(const char* new_fault, int new_delay_ms) {
  finish_queue();
  fault = new_fault;
  delay_ms = new_delay_ms;
}

extern "C" int toy_launches() { return launches; }

extern "C" int toy_get_completed_count() { return completed_count; }

extern "C" void toy_set_blocked(int value) { is_blocked = value; }

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("toy");
  params->sub_device_type = const_cast<char*>("1");
  C_DeviceInterface& device = *params->interface;

  auto nothing = [](auto...) { return C_SUCCESS; };
  device.set_device = nothing;
  device.create_stream = nothing;
  device.destroy_stream = nothing;
  device.create_event = nothing;
  device.destroy_event = nothing;
  device.record_event = nothing;
  device.stream_wait_event = nothing;

  auto synchronize = [](auto...) { return finish_queue(); };
  device.synchronize_device = synchronize;
  device.synchronize_stream = synchronize;
  device.synchronize_event = synchronize;

  device.get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) { return ids[0] = 0, C_SUCCESS; };
  device.get_device = [](C_Device current) { return current->id = 0, C_SUCCESS; };

  device.device_memory_allocate = [](C_Device, void** memory, size_t size) {
    *memory = std::aligned_alloc(64, (size / 64 + 1) * 64);
    return *memory ? C_SUCCESS : C_FAILED;
  };
  device.device_memory_deallocate = [](C_Device, void* memory, size_t) {
    finish_queue();
    std::free(memory);
    return C_SUCCESS;
  };
  device.memory_copy_h2d = device.memory_copy_d2h = device.memory_copy_d2d = copy;
}

PD_BUILD_PHI_KERNEL(dot, toy, ALL_LAYOUT, Dot, float) {}
PD_BUILD_PHI_KERNEL(dot_grad, toy, ALL_LAYOUT, DotGrad, float) {}
PD_BUILD_PHI_KERNEL(scale, toy, ALL_LAYOUT, Scale, float) {}
PD_BUILD_PHI_KERNEL(tanh, toy, ALL_LAYOUT, Tanh, float) {}
PD_BUILD_PHI_KERNEL(relu, toy, ALL_LAYOUT, Relu, float) {}
PD_BUILD_PHI_KERNEL(cos, toy, ALL_LAYOUT, Cos, float) {}
