#!/usr/bin/env bash
# Installs optest from a wheel and from a git URL, and runs examples against each copy.
set -euo pipefail
checkout=$PWD
bin=$(cd "$1/bin" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" clone
"$bin/pip" wheel --quiet --no-deps --wheel-dir wheels ./clone
mv clone/examples .
for source in wheels/*.whl "git+file://$checkout"; do
  rm -rf site results
  "$bin/pip" install --quiet --no-deps --target site "$source"
  export PYTHONPATH=$scratch/site
  "$bin/python" -c "import optest; assert optest.__file__.startswith('$scratch/site/')"
  test -f site/optest/py.typed
  OPTEST_RESULTS=results "$bin/python" -m unittest --buffer \
    examples.test_operators examples.test_shapes_only examples.test_custom_operators
  "$bin/python" -m optest report results --html report.html > /dev/null
done
