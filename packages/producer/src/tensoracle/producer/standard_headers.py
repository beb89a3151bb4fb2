"""The C and C++ standard headers, which NVRTC lacks, over the `cuda/std` headers and NVRTC's built-in functions."""

import math
import re
from fnmatch import fnmatchcase

_PREFIX = "tensoracle/"


def _in_std(names: str, home: str = "") -> str:
    return "namespace std {\n" + "".join(f"using {home}::{name};\n" for name in names.split()) + "}\n"


def _macros(**values: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


_UNARY = (
    "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor ilogb lgamma llrint "
    "llround log log10 log1p log2 logb lrint lround nearbyint rint round sin sinh sqrt tan tanh tgamma trunc"
)
_BINARY = "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder"
_FUNCTIONS = f"{_UNARY} {_BINARY} fma frexp ldexp modf nan remquo scalbln scalbn"
# C++ computes in double for integers and for mixed types, where NVRTC's two overloads are ambiguous.
_PROMOTION = """namespace tensoracle_math {
template <class A, class B = A>
using promoted = typename ::cuda::std::enable_if<
    ::cuda::std::is_arithmetic<A>::value && ::cuda::std::is_arithmetic<B>::value &&
    (::cuda::std::is_integral<A>::value || !::cuda::std::is_same<A, B>::value), int>::type;
}
"""
_PROMOTION += "".join(
    f"template <class A, tensoracle_math::promoted<A> = 0> auto {name}(A a) -> decltype(::{name}(0.0))"
    f" {{ return ::{name}(double(a)); }}\n"
    for name in _UNARY.split()
) + "".join(
    f"template <class A, class B, tensoracle_math::promoted<A, B> = 0> double {name}(A a, B b)"
    f" {{ return ::{name}(double(a), double(b)); }}\n"
    for name in _BINARY.split()
)
_MATH_CONSTANTS = {
    "M_E": math.e,
    "M_LOG2E": 1.4426950408889634,
    "M_LOG10E": 0.4342944819032518,
    "M_LN2": 0.6931471805599453,
    "M_LN10": 2.302585092994046,
    "M_PI": math.pi,
    "M_PI_2": math.pi / 2,
    "M_PI_4": math.pi / 4,
    "M_1_PI": 0.3183098861837907,
    "M_2_PI": 0.6366197723675814,
    "M_2_SQRTPI": 1.1283791670955126,
    "M_SQRT2": 1.4142135623730951,
    "M_SQRT1_2": 0.7071067811865476,
}
_INTEGERS = " ".join(
    f"{sign}int{kind}_t"
    for sign in ("", "u")
    for kind in (
        "ptr",
        "max",
        *(f"{speed}{bits}" for speed in ("", "_least", "_fast") for bits in (8, 16, 32, 64)),
    )
)

# Each serves as <name.h> and as <cname>. Functions come from NVRTC, which has the ones that nvcc uses.
_C = {
    "assert": "#include <cuda/std/cassert>\n",
    "float": "#include <cuda/std/cfloat>\n",
    "inttypes": "#include <tensoracle/stdint>\n"
    + _macros(
        **{
            f"PRI{letter}{bits}": f'"{"ll" * (bits not in (8, 16, 32))}{letter}"'
            for letter in "diouxX"
            for bits in (8, 16, 32, 64, "MAX", "PTR")
        }
    ),
    "limits": "#include <cuda/std/climits>\n",
    "math": "#include <cuda/std/cmath>\n#include <cuda/std/limits>\n#include <cuda/std/type_traits>\n"
    + _PROMOTION
    + "#include <tensoracle/constants>\ntypedef float float_t;\ntypedef double double_t;\n"
    + _in_std(f"abs isfinite isinf isnan signbit {_FUNCTIONS} {_FUNCTIONS.replace(' ', 'f ')}f")
    + _in_std("fpclassify isnormal isunordered", "::cuda::std"),
    **dict.fromkeys(["iso646", "stdalign", "stdarg", "stdbool"], ""),
    "stddef": "#include <cuda/std/cstddef>\n"
    # That of cuda/std is not a constant expression.
    + "#undef offsetof\n"
    + "#define offsetof(type, member) ((::size_t)__INTADDR__(&((type*)0)->member))\n"
    + _macros(NULL="0")
    + _in_std("size_t ptrdiff_t nullptr_t max_align_t byte", "::cuda::std"),
    "stdint": "#include <cuda/std/cstdint>\n" + _in_std(_INTEGERS),
    "stdio": "#include <tensoracle/stddef>\n" + _in_std("printf"),
    "stdlib": "#include <tensoracle/stddef>\n"
    + _macros(RAND_MAX=2**31 - 1, EXIT_SUCCESS=0, EXIT_FAILURE=1)
    + _in_std("abs labs llabs malloc free"),
    "string": "#include <tensoracle/stddef>\n" + _in_std("memcpy memset"),
    "time": "#include <tensoracle/stddef>\n" + _in_std("clock clock_t"),
}
_TRAITS = (
    "is_same is_integral is_floating_point is_arithmetic is_signed is_unsigned is_pointer is_const is_void is_enum "
    "is_convertible is_base_of is_trivially_copyable"
)
_TRANSFORMS = (
    "enable_if conditional decay common_type make_signed make_unsigned remove_const remove_cv remove_pointer "
    "remove_reference underlying_type"
)
# With their common names. Showing all of cuda::std would make sqrt ambiguous after `using namespace std`.
_LIBRARY = {
    "algorithm": "min max minmax clamp swap copy fill find lower_bound upper_bound min_element max_element",
    "array": "array get",
    "atomic": "atomic atomic_ref memory_order memory_order_relaxed",
    "bit": "bit_cast popcount countl_zero countr_zero rotl rotr",
    "bitset": "bitset",
    "functional": "plus minus multiplies less greater",
    "initializer_list": "",
    "iterator": "iterator_traits begin end distance",
    "limits": "numeric_limits",
    "numeric": "accumulate inner_product iota gcd lcm",
    "optional": "optional nullopt",
    "ratio": "ratio",
    "span": "span",
    "tuple": "tuple make_tuple tie get",
    "type_traits": f"integral_constant true_type false_type {_TRAITS} {_TRAITS.replace(' ', '_v ')}_v "
    f"{_TRANSFORMS} {_TRANSFORMS.replace(' ', '_t ')}_t",
    "utility": "pair make_pair get swap declval index_sequence make_index_sequence",
    "variant": "variant get",
}
# Only their overloads for complex numbers, for the same reason.
_OF_COMPLEX = "abs acos acosh asin asinh atan atanh cos cosh exp log log10 norm pow sin sinh sqrt tan tanh"
_COMPLEX = "#include <cuda/std/complex>\n#include <cmath>\n" + _in_std(
    "complex real imag conj arg polar", "::cuda::std"
)
_COMPLEX += "".join(
    f"namespace std {{ template <class T, class... U> auto {name}(const complex<T>& z, const U&... more)"
    f" {{ return ::cuda::std::{name}(z, more...); }} }}\n"
    for name in _OF_COMPLEX.split()
)
_RARER = "concepts numbers"
_REST = _PREFIX + "rest_of_std"

HEADERS: dict[str, bytes] = {
    name: f"#pragma once\n{text}".encode()
    for name, text in {
        **{_PREFIX + name: text for name, text in _C.items()},
        **{alias: f"#include <{_PREFIX}{name}>\n" for name in _C for alias in (f"{name}.h", f"c{name}")},
        **{
            name: f"#include <cuda/std/{name}>\n#include <cstddef>\n{_in_std(common, '::cuda::std')}"
            for name, common in _LIBRARY.items()
        },
        **{name: f"#include <cuda/std/{name}>\n#include <{_REST}>\n" for name in _RARER.split()},
        **dict.fromkeys(["alloca.h", "malloc.h"], "#include <cstdlib>\n"),
        "complex": _COMPLEX,
        "memory.h": "#include <cstring>\n",
        _REST: "#include <cstddef>\nnamespace std { using namespace ::cuda::std; }\n",
        # On their own, since cuda/std's integer types would clash with those that a source defines.
        _PREFIX + "constants": _macros(
            INFINITY="__builtin_bit_cast(float, 0x7f800000u)",
            NAN="__builtin_bit_cast(float, 0x7fc00000u)",
            HUGE_VALF="__builtin_bit_cast(float, 0x7f800000u)",
            HUGE_VAL="__builtin_bit_cast(double, 0x7ff0000000000000ull)",
            MAXFLOAT="3.40282347e+38F",
            **_MATH_CONSTANTS,
        ),
        "sys/types.h": "#include <cstdint>\ntypedef long ssize_t;\n"
        + "".join(f"typedef unsigned {kind} u{kind};\n" for kind in ("short", "int", "long")),
    }.items()
}
"""By the name that a source includes."""

# Sources rely on these with no include, since nvcc's cuda_runtime.h brings in much of the host's library.
_IMPLICIT = {
    _PREFIX + "constants": rf"INFINITY|NAN|HUGE_VALF?|MAXFLOAT|{'|'.join(_MATH_CONSTANTS)}",
    "stdint.h": r"u?int(_least|_fast)?(8|16|32|64|ptr|max)_t|U?INT(8|16|32|64)_(MIN|MAX|C)|SIZE_MAX",
    "limits.h": r"CHAR_BIT|[SU]?(CHAR|SHRT|INT|LONG|LLONG)_(MIN|MAX)",
    "stddef.h": r"NULL|offsetof",
    "float.h": r"(FLT|DBL)_(MIN|MAX|EPSILON)",
    "limits": r"numeric_limits",
    "algorithm": r"min|max",
    "sys/types.h": r"ushort|uint|ulong|ssize_t",
}
_UNDEFINED = re.compile(r'error: (?:identifier "(\w+)" is undefined|namespace "std" has no member "(\w+)")')
_AMBIGUOUS = re.compile(r'error: more than one instance of overloaded function "(\w+)"')

_IN_CUDA_STD = (
    "barrier charconv execution expected latch mdspan ranges semaphore source_location string_view version"
)
# Patterns, and what a kernel uses instead.
_HOST_ONLY = {
    "iostream ostream istream sstream fstream strstream syncstream ios iosfwd iomanip streambuf format "
    "print filesystem": "<cstdio> and printf",
    "vector deque list forward_list valarray map set unordered_map unordered_set queue stack": (
        "<array>, or a pointer and a size"
    ),
    "string regex locale clocale locale.h codecvt": "<cuda/std/string_view> or a const char*",
    "cctype ctype.h cwctype wctype.h c[uw]char [uw]char.h strings.h": "plain char comparisons",
    "memory new memory_resource scoped_allocator": "<cuda/std/memory>, or <cstdlib> and malloc",
    "random": "<curand_kernel.h>, from include_dirs",
    "chrono sys/time.h": "<cuda/std/chrono> or clock64()",
    "thread mutex shared_mutex future condition_variable stop_token coroutine pthread.h threads.h stdatomic.h omp.h": (
        "<cuda/atomic> or <cuda/barrier>"
    ),
    "stdexcept exception system_error cerrno errno.h csignal signal.h csetjmp setjmp.h": "<cassert> and assert",
    "any typeinfo typeindex compare": "<type_traits> or <variant>",
    "cfenv fenv.h": "the rounding intrinsics, such as __fadd_rz",
    "unistd.h fcntl.h sys/* windows.h bits/stdc++.h": "<cstdint>, <cstddef> and <cmath>",
    "complex.h ccomplex tgmath.h ctgmath": "<cuComplex.h> or <complex>",
    "torch/* ATen/* c10/* pybind11/* Python.h NvInfer*.h": "<cuda_fp16.h> and plain pointers",
    "cublas*.h cudnn*.h cufft.h cusparse.h curand.h": "<mma.h>, or a library of device code from include_dirs",
    **{name: f"<cuda/std/{name}>" for name in _IN_CUDA_STD.split()},
}


def implicit_headers(log: str) -> set[str]:
    """The headers that would declare the names that a compiler's log misses."""
    wanted = {"math.h"} if set(_AMBIGUOUS.findall(log)) & set(_FUNCTIONS.split()) else set()
    for bare, member in _UNDEFINED.findall(log):
        found = {header for header, names in _IMPLICIT.items() if re.fullmatch(names, bare or member)}
        found |= {f"{name}.h" for name in ("math", "stddef", "stdlib") if f"::{member};" in _C[name]}
        wanted |= found or ({_REST} if member else set())
    return wanted


def advice_for(header: str) -> str:
    """What to say of a header that was not found, or "" if it is not a standard one."""
    for patterns, instead in _HOST_ONLY.items():
        if any(fnmatchcase(header, pattern) for pattern in patterns.split()):
            return (
                f"<{header}> is for host code, and cannot work under NVRTC. In a kernel use {instead}; "
                "put host code inside #ifndef __CUDACC_RTC__."
            )
    return ""
