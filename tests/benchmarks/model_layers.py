"""Stock transformers layers under `optest.check`, with no reference. Needs the `benchmarks` extra.

python -m tests.benchmarks.model_layers [--seeds 5] [--layers llama ...] [--precisions float32 ...]

Each layer must pass, and must fail once the gradient of one parameter is 3% too large.
"""

import argparse
import itertools
import sys
import time

import torch
import transformers
from transformers.models.bert.modeling_bert import BertLayer
from transformers.models.gpt2.modeling_gpt2 import GPT2Block
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding
from transformers.models.mixtral.modeling_mixtral import MixtralDecoderLayer, MixtralRotaryEmbedding

import optest
from optest.execution.failures.gradient import GradientFailure
from tests.benchmarks.support import quiet

BATCH_SIZE, SEQUENCE_LENGTH, HIDDEN_SIZE, INTERMEDIATE_SIZE, HEAD_COUNT = 2, 12, 32, 48, 4
SIZES = {
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": INTERMEDIATE_SIZE,
    "num_attention_heads": HEAD_COUNT,
    "num_hidden_layers": 1,
}
PRECISIONS = ("float32", "bfloat16", "autocast")
GRADIENT_FACTOR = 1.03


def make_causal_mask(dtype):
    shape = (BATCH_SIZE, 1, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    return torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu(1)


def build_decoder(layer_type, rotary_type, config, x):
    position_ids = torch.arange(SEQUENCE_LENGTH)[None]
    return layer_type(config, 0), {
        "attention_mask": make_causal_mask(x.dtype),
        "position_ids": position_ids,
        "position_embeddings": rotary_type(config)(x, position_ids),
    }


def build_llama(x, **options):
    config = transformers.LlamaConfig(num_key_value_heads=2, **SIZES, **options)
    return build_decoder(LlamaDecoderLayer, LlamaRotaryEmbedding, config, x)


def build_mixtral(x, **options):
    config = transformers.MixtralConfig(
        num_key_value_heads=2,
        num_local_experts=4,
        experts_implementation="eager",
        **SIZES,
        **options,
    )
    layer, kwargs = build_decoder(MixtralDecoderLayer, MixtralRotaryEmbedding, config, x)
    for parameter in layer.mlp.parameters():  # only a whole model initializes them
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return layer, kwargs


def build_gpt2(x, **options):
    config = transformers.GPT2Config(n_embd=HIDDEN_SIZE, n_head=HEAD_COUNT, n_layer=1, **options)
    return GPT2Block(config, 0), {"attention_mask": make_causal_mask(x.dtype)}


def build_bert(x, **options):
    padding_mask = x.new_zeros(BATCH_SIZE, 1, 1, SEQUENCE_LENGTH)
    padding_mask[-1, ..., -3:] = torch.finfo(x.dtype).min
    return BertLayer(transformers.BertConfig(**SIZES, **options)), {"attention_mask": padding_mask}


BUILDERS = {"llama": build_llama, "gpt2": build_gpt2, "bert": build_bert, "mixtral": build_mixtral}


class ScaledGradient(torch.nn.Module):
    """A parametrization that keeps a parameter's value, and scales its gradient."""

    def forward(self, parameter):
        return parameter + (GRADIENT_FACTOR - 1) * (parameter - parameter.detach())


def corrupt_gradient(layer, seed):
    """Scale the gradient of one weight matrix, which `seed` selects."""
    names = [name for name, parameter in layer.named_parameters() if parameter.ndim > 1]
    path, _, name = names[seed % len(names)].rpartition(".")
    torch.nn.utils.parametrize.register_parametrization(
        layer.get_submodule(path), name, ScaledGradient()
    )


def check_layer(name, precision, seed, is_wrong, options):
    """Return the `CheckFailure`, or None."""
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    x = torch.randn(BATCH_SIZE, SEQUENCE_LENGTH, HIDDEN_SIZE).to(dtype)
    layer, kwargs = BUILDERS[name](x, attn_implementation=options.attention)
    layer = layer.to(dtype).eval()
    if is_wrong:
        corrupt_gradient(layer, seed)
    try:
        with quiet(), torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            # The other checks could only add failures to a wrong gradient's.
            optest.check(
                layer, (x,), kwargs, skip=("edge_cases", "transforms") if is_wrong else options.skip
            )
    except optest.CheckFailure as error:
        return error
    return None


def is_expected_verdict(error, is_wrong):
    if not is_wrong or error is None:
        return (error is not None) == is_wrong
    return any(isinstance(failure, GradientFailure) for failure in error.failure.walk())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--layers", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--attention", choices=("eager", "sdpa"), default="eager")
    parser.add_argument("--skip", nargs="+", default=(), help="checks or kinds of edge case")
    parser.add_argument("--only", choices=("correct", "wrong"))
    parser.add_argument("--verbose", action="store_true", help="print each unexpected failure")
    options = parser.parse_args()
    kinds = [options.only] if options.only else ["correct", "wrong"]
    cases = list(itertools.product(options.layers, options.precisions, range(options.seeds), kinds))
    wrong_verdict_count = 0
    for name, precision, seed, kind in cases:
        start = time.perf_counter()
        error = check_layer(name, precision, seed, kind == "wrong", options)
        is_expected = is_expected_verdict(error, kind == "wrong")
        wrong_verdict_count += not is_expected
        verdict = type(error).__name__ if error else "pass"
        print(
            f"{name:8} {precision:9} seed {seed} {kind:8} {verdict:13}"
            f"{time.perf_counter() - start:6.1f} s {'' if is_expected else 'WRONG VERDICT'}",
            flush=True,
        )
        if options.verbose and error and not is_expected:
            print(error)
    print(f"{wrong_verdict_count} wrong verdicts in {len(cases)} checks")
    return 1 if wrong_verdict_count else 0


if __name__ == "__main__":
    sys.exit(main())
