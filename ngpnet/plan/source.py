"""Writes a kernel's translation unit: one include, a struct of constants and an entry point."""

from collections.abc import Iterable, Mapping

from ngpnet.plan.program import Argument, Binding, Blocks, Kernel, Launch

TYPE_NAMES = {"float16": "Half", "bfloat16": "BFloat", "float32": "float"}
TYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}

Constant = bool | int | float | str

_AFTER_PREVIOUS = """\
  wait_for_previous_kernel();
  let_next_kernel_start();
  kernel.run();
"""
_BESIDE_PREVIOUS = """\
  if (block_index() > 0) let_next_kernel_start();
  kernel.run();
  if (block_index() == 0) wait_for_previous_kernel();
"""


def literal(value: Constant) -> str:
    """`value` in C++. A string is an expression that the planner made, never a user's text."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value.hex()}f"
    return f"{value}u" if isinstance(value, int) and value >= 2**31 else str(value)


def braced(*values: Constant) -> str:
    return "{" + ", ".join(map(literal, values)) + "}"


def type_list(names: Iterable[str]) -> str:
    return f"List<{', '.join(names)}>"


def numbered_types(prefix: str, count: int) -> str:
    """The list of `{prefix}0`, `{prefix}1` and so on."""
    return type_list(f"{prefix}{i}" for i in range(count))


def struct(
    name: str,
    types: Mapping[str, str] | None = None,
    functions: Mapping[str, str] | None = None,
    /,
    **constants: Constant,
) -> str:
    """`functions` maps signatures to the expressions that they return."""
    members = [f"  using {alias} = {meaning};" for alias, meaning in (types or {}).items()]
    members += [f"  static constexpr auto {key} = {literal(v)};" for key, v in constants.items()]
    members += [
        f"  static NGPNET_FN constexpr {signature} {{ return {result}; }}"
        for signature, result in (functions or {}).items()
    ]
    return "\n".join([f"struct {name} {{", *members, "};"])


def table(type_name: str, name: str, rows: Iterable[str]) -> str:
    """An array that kernels can index at run time."""
    return f"NGPNET_TABLE {type_name} {name}[] = {{\n  " + ",\n  ".join(rows) + "};\n"


def make_launch(
    header: str,
    template: str,
    definitions: str,
    arguments: Mapping[str, Argument],
    *,
    threads: int,
    blocks: Blocks,
    shared_bytes: int = 0,
    blocks_per_multiprocessor: int = 1,
    last_chunk_only: bool = False,
    needs_cache: bool = False,
    beside_previous: bool = False,
    prepares: bool = False,
    one_field: bool = False,
    host_array: tuple[str, Binding, int] | None = None,
) -> Launch:
    """A launch of `template<Config>::run`, where `definitions` ends by defining `Config`.

    The keys of `arguments` name members of the template, so the compiler checks them.

    A kernel that starts early inherits its predecessor's split of L1 and shared memory, which
    changes only on an idle multiprocessor. So one that `needs_cache` does not start early.

    One that runs `beside_previous` needs nothing of its predecessor, and takes the multiprocessors
    that it leaves idle. Its first block waits at the end, and lets the next kernel start only by
    ending. So when any kernel starts, all before its predecessor have ended.

    One that `prepares` calls that member first, while it would otherwise wait for its predecessor.

    One that only ever has `one_field` leaves its pointers among the parameters, not in registers.

    A `host_array` is a member, the binding of an array on the host, and its bytes. The launch
    copies these into the kernel's parameters, and the member points at them there.
    """
    name = "ngpnet_" + "".join(f"_{c.lower()}" if c.isupper() else c for c in template)[1:]
    assignments = "".join(
        f"  bind(kernel.{member}, words.at[{i}], {0 if one_field else f'words.strides[{i}]'});\n"
        for i, member in enumerate(arguments)
    )
    words = list(arguments.values())
    if host_array:
        member, binding, size = host_array
        assignments += f"  point_at(kernel.{member}, words.at[{len(words)}]);\n"
        words += [Argument(binding, offset, is_on_host=True) for offset in range(0, size, 8)]
    body = _BESIDE_PREVIOUS if beside_previous else _AFTER_PREVIOUS
    if prepares:
        body = f"  kernel.prepare();\n{body}"
    source = (
        '#include "kernels/entry.cuh"\n'
        f'#include "kernels/{header}.cuh"\n'
        "using namespace ngpnet;\n"
        f"{definitions}\n"
        f"NGPNET_KERNEL({name}, {threads}, {blocks_per_multiprocessor})"
        f"(const StridedWords<{len(words)}, {len(arguments)}> words) {{\n"
        f"  assume_launch({threads});\n"
        f"  {template}<Config> kernel = {{}};\n"
        f"{assignments}{body}}}\n"
    )
    kernel = Kernel(name, source, threads, shared_bytes)
    starts_early = beside_previous or not needs_cache
    return Launch(kernel, blocks, tuple(words), last_chunk_only, starts_early)
