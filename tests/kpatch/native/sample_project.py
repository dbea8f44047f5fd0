"""A small C++ project in vLLM's layout, with a fake dispatcher, that g++ compiles in a second."""

import json
import subprocess
import sys
from types import SimpleNamespace

from kpatch.native.compile_commands import BuildDescription, ExtensionLibrary, TranslationUnit
from kpatch.native.configure import write_files

_LIBRARY_HEADER = """
extern "C" void define_op(const char*, const char*);
extern "C" void register_op(const char*, const char*, const char*, int (*)());
namespace torch { const char* const kCUDA = "CUDA"; }
struct Library {
  const char *name, *key;
  void def(const char* schema) { define_op(name, schema); }
  void def(const char* op, int (*kernel)()) { def(op); impl(op, kernel); }
  void impl(const char* op, int (*kernel)()) { impl(op, key, kernel); }
  void impl(const char* op, const char* key, int (*kernel)()) {
    register_op(name, op, key, kernel);
  }
};
#define BLOCK(name, key, m, id) BLOCK_WITH_ID(name, key, m, id)
#define BLOCK_WITH_ID(name, key, m, id) static void init##id(Library&); \\
  static int run##id = [] { Library library{#name, #key}; init##id(library); return 0; }(); \\
  void init##id(Library& m)
#define TORCH_BOX(function) function
#define TORCH_LIBRARY_FRAGMENT(name, m) BLOCK(name, CompositeImplicitAutograd, m, __COUNTER__)
#define TORCH_LIBRARY_EXPAND(name, m) static int owner = (define_op("", "owner"), 0); \\
  TORCH_LIBRARY_FRAGMENT(name, m)
#define STABLE_TORCH_LIBRARY_FRAGMENT(name, m) TORCH_LIBRARY_FRAGMENT(name, m)
#define STABLE_TORCH_LIBRARY_IMPL(name, key, m) BLOCK(name, key, m, __COUNTER__)
#define REGISTER_EXTENSION(name) extern "C" int PyModule_Create(); \\
  extern "C" __attribute__((weak)) int PyModule_Create() { return 0; }
"""
_DISPATCHER = """
extern "C" {
int printf(const char*, ...);
struct { const char *name, *op, *key; int (*kernel)(); } entries[200];
int entry_count;
void define_op(const char* name, const char* schema) { printf("def %s::%s\\n", name, schema); }
void register_op(const char* name, const char* op, const char* key, int (*kernel)()) {
  entries[entry_count++] = {name, op, key, kernel};
}
const char* get_field(int index, int field) { return (&entries[index].name)[field]; }
int call_op(int index) { return entries[index].kernel(); }
}
"""
_RUN_OPS = """
import ctypes, json, sys
torch = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
torch.get_field.restype = ctypes.c_char_p
for path in sys.argv[2:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL if path.endswith("_C.abi3.so") else ctypes.RTLD_LOCAL)
indexes = {
    "{}::{} {}".format(*(torch.get_field(index, field).decode() for field in range(3))): index
    for index in range(ctypes.c_int.in_dll(torch, "entry_count").value)
}
print(json.dumps({op: torch.call_op(index) for op, index in sorted(indexes.items())}))
"""
CORE_OPS = (
    *("alone", "base", "middle", "top", "shards", "count", "read_count", "ticket", "next_ticket"),
    *("create_handle", "use_handle", "cached", "also_cached", "external"),
)
FILES = {
    "csrc/ops.h": "".join(f"int {name}();\n" for name in CORE_OPS) + "int gated();\n",
    "csrc/torch_bindings.cpp": (
        '#include "ops.h"\n#include <library.h>\nSTABLE_TORCH_LIBRARY_FRAGMENT(_C, ops) {\n'
        + "".join(f'  ops.def("{name}()"\n " -> int");\n' for name in (*CORE_OPS, "gated", "own"))
        + "}\nSTABLE_TORCH_LIBRARY_IMPL(_C, CUDA, ops) {\n"
        + "".join(f'  ops.impl("{name}", TORCH_BOX(&{name}));\n' for name in CORE_OPS)
        + '#ifdef USE_ROCM\n  ops.impl("gated", TORCH_BOX(&gated));\n#endif\n}\n'
        + 'STABLE_TORCH_LIBRARY_IMPL(_C, CPU, ops) { ops.impl("alone", TORCH_BOX(&alone)); }\n'
    ),
    "csrc/scale.h": "#pragma once\ntemplate <int N> int scale() { return N * 10; }\n",
    "csrc/alone.cpp": """#include "scale.h"
int gated() { return 0; }
int alone() {
#ifdef USE_ROCM
  return 300;
#else
  return scale<1>() + 100;
#endif
}
int line_number() { return __LINE__; }
""",
    "csrc/own.cpp": """#include <library.h>
int line_number();
static int own() { return 5 + line_number(); }
STABLE_TORCH_LIBRARY_FRAGMENT(_C, m) { m.def("own_extra() -> int"); }
STABLE_TORCH_LIBRARY_IMPL(_C, CUDA, m) {
  m.impl("own", TORCH_BOX(&own));
  m.impl("own_extra", TORCH_BOX(&own));
}
""",
    "csrc/base.cpp": """namespace vllm { int helper(int x) { return x + 1; } }
int base() { return vllm::helper(1); }
""",
    "csrc/middle.inc": "return vllm::helper(2);\n",
    "csrc/middle.cpp": """namespace vllm { int helper(int); }
int middle() {
#include "middle.inc"
}
""",
    "csrc/top.cpp": '#include "ops.h"\nint top() { return middle() * 2; }\n',
    "csrc/shard.h": "template <int N> int launch();\n",
    "csrc/shard.cuh": "template <int N> int launch() { return N + 40; }\n",
    "csrc/shard1.cpp": '#include "shard.cuh"\ntemplate int launch<1>();\n',
    "csrc/shard2.cpp": '#include "shard.cuh"\ntemplate int launch<2>();\n',
    "csrc/shards.cpp": '#include "shard.h"\nint shards() { return launch<1>() * launch<2>(); }\n',
    "csrc/counter.cpp": "int add_to_counter(int x) { static int total; return total += x; }\n",
    "csrc/count.cpp": "int add_to_counter(int);\nint count() { return add_to_counter(3); }\n",
    "csrc/read_count.cpp": (
        "int add_to_counter(int);\nint read_count() { return add_to_counter(0); }\n"
    ),
    "csrc/ticket.h": "inline int take_ticket() { static int last = 7; return ++last; }\n",
    "csrc/ticket.cpp": '#include "ticket.h"\nint ticket() { return take_ticket(); }\n',
    "csrc/next_ticket.cpp": '#include "ticket.h"\nint next_ticket() { return take_ticket(); }\n',
    "csrc/handle.h": "struct Communicator { int rank = 4; };\n",
    "csrc/create_handle.cpp": (
        '#include "handle.h"\nint create_handle() { return (new Communicator)->rank; }\n'
    ),
    "csrc/use_handle.cpp": """#include "handle.h"
static int get_rank(long handle) { return reinterpret_cast<Communicator*>(handle)->rank; }
int use_handle() { return 1; }
""",
    "csrc/cached.h": """inline int query() { return 6; }
inline int device_properties = query();
inline int get_limit() { static const int limit = query(); return limit + device_properties; }
""",
    "csrc/cached.cpp": '#include "cached.h"\nint cached() { return get_limit(); }\n',
    "csrc/also_cached.cpp": '#include "cached.h"\nint also_cached() { return get_limit(); }\n',
    "csrc/tile.cpp": "int get_tile() { return 8; }\n",
    "csrc/external.cpp": """#include "cutlass/cutlass.h"
int get_tile();
int external() { return get_tile(); }
""",
    "csrc/rocm/only.cpp": "int rocm_only() { return 1; }\n",
    "csrc/moe/sum.cpp": """#include "scale.h"
namespace vllm { int helper(int x) { return x + 50; } }
int moe_sum() { return scale<1>() + vllm::helper(0); }
int moe_size() { return 9; }
""",
    "csrc/moe/torch_bindings.cpp": """#include <library.h>
int moe_sum();
int moe_size();
TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, m) {
  m.def("moe_sum() -> int");
  m.impl("moe_sum", torch::kCUDA,
         &moe_sum);
  m.def("moe_size", &moe_size);
}
REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
""",
    "csrc/allocator.cpp": "void* PyInit_allocator() { return 0; }\n",
    "csrc/cpu/cache.cpp": "int cpu_cache() { return 0; }\n",
    "csrc/generate.py": "print()\n",
}
UNITS = [path for path in FILES if path.endswith(".cpp") and "/cpu/" not in path]
FILES["CMakeLists.txt"] = f"set(SOURCES {' '.join(UNITS)})\n"
FILES["csrc/unused.cpp"] = "int unused() { return 0; }\n"
MODULES = {
    "_C": [path for path in UNITS if path.count("/") == 1 and "allocator" not in path],
    "_moe_C": [path for path in UNITS if "/moe/" in path],
}
CONTENTS = {path: text.encode() for path, text in FILES.items()}


def edit_file(path, old, new):
    """Return the `changes` that replace `old` with `new` in the sample file `path`."""
    assert old in FILES[path]
    return {path: FILES[path].replace(old, new).encode()}


class SampleDescription(SimpleNamespace):
    get_link_command = BuildDescription.get_link_command

    def write_sources(self, directory, changes, units):
        write_files(directory, {**self.files, **changes})


class SampleProject:
    """Builds the fake torch and the original libraries in `directory`."""

    def __init__(self, directory):
        self.source_directory = directory / "source"
        self.root = directory / "site"
        self._torch = directory / "torch"
        write_files(self.source_directory, CONTENTS)
        torch_files = {
            "include/library.h": _LIBRARY_HEADER.encode(),
            "lib/main.cpp": _DISPATCHER.encode(),
        }
        write_files(self._torch, {**torch_files, "include/cutlass/cutlass.h": b""})
        command = ["g++", "-shared", "-fPIC", "main.cpp", "-Wl,-soname,libtorch.so"]
        subprocess.run([*command, "-o", "libtorch.so"], cwd=self._torch / "lib", check=True)
        for name in ("libtorch_cpu.so", "libc10.so"):
            (self._torch / "lib" / name).symlink_to("libtorch.so")
        toolchain = SimpleNamespace(
            language="HIP",
            cxx=SimpleNamespace(command=("g++",)),
            torch_directory=self._torch,
            torch_version="2.14.0",
            runtime_libraries=(),
        )
        libraries = tuple(
            ExtensionLibrary(
                name,
                {path: TranslationUnit(path, path, self._get_arguments(name)) for path in paths},
            )
            for name, paths in MODULES.items()
        )
        self.description = SampleDescription(
            toolchain=toolchain, libraries=libraries, fingerprint="sample", files=CONTENTS
        )
        self.libraries = [self.root / "vllm" / f"{name}.abi3.so" for name in MODULES]
        (self.root / "vllm").mkdir(parents=True)
        for (name, paths), library in zip(MODULES.items(), self.libraries, strict=True):
            # Like vLLM's libraries, these export their inline functions and templates.
            command = [*self._get_arguments(name), "-shared", *paths, "-o", library]
            command += ["-Wl,-Bsymbolic-functions"]
            subprocess.run(command, cwd=self.source_directory, check=True)

    def _get_arguments(self, module_name):
        includes = ("-Icsrc", f"-I{self._torch}/include")
        return ("g++", "-std=c++17", "-fPIC", f"-DTORCH_EXTENSION_NAME={module_name}", *includes)

    def run_ops(self, *extra_libraries):
        """Load the libraries, and return the result of each op and the number of definitions."""
        libraries = [self._torch / "lib/libtorch.so", *self.libraries, *extra_libraries]
        command = [sys.executable, "-S", "-c", _RUN_OPS, *libraries]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        results = next(line for line in lines.splitlines() if line.startswith("{"))
        return json.loads(results), lines.count("def ")
