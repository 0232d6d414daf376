"""The script that builds a custom operator. A bad library can abort only this process."""

import json
import re
import sys
from pathlib import Path

# The variable that PD_BUILD_OP defines, as mangled in the library's symbol table.
DEFINITION = re.compile(rb"_ZL\d+__op_meta_info_(\w+)__\0")


def main() -> None:
    from paddle.base.framework import OpProtoHolder
    from paddle.utils.cpp_extension import load

    request = json.loads(sys.argv[1])
    registered = OpProtoHolder.instance().op_proto_map
    built_in_names = set(registered)
    load(**request)
    # Paddle silently skips an operator with a built-in's name, so search the library too.
    library = Path(request["name"], request["name"] + ".so").read_bytes()
    names = (set(registered) - built_in_names) | {
        name.decode() for name in DEFINITION.findall(library)
    }
    if not names:
        sys.exit("error: the sources define no operator with PD_BUILD_OP, or none with a new name")
    Path("operators.json").write_text(json.dumps(sorted(names)))


if __name__ == "__main__":
    main()
