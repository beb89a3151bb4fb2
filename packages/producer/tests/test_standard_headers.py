"""Kernels as people write them for nvcc."""

import re
import struct

import pytest

from tensoracle.producer import CompileError, standard_headers

C_USES = {
    "assert": "assert(n > 0);",
    "float": "static_assert(FLT_MAX > 3.4e38f && DBL_EPSILON == 0x1p-52 && FLT_MIN == 0x1p-126f);",
    "inttypes": 'printf("%" PRId64 "%" PRIxPTR, int64_t(n), uintptr_t(y));',
    "limits": "static_assert(INT_MAX == 2147483647 && CHAR_BIT == 8 && ULLONG_MAX == ~0ull);",
    "math": "static_assert(INFINITY > 3e38f && HUGE_VAL > 1e308); *y = sqrt(*y) * M_PI + isnan(NAN) + pow(*y, 0.5) + log(n);",
    "stdarg": "va_list list; (void)list;",
    "stddef": "struct P { char a; int b; }; static_assert(offsetof(P, b) == 4); ptrdiff_t d = y != NULL; *y = d;",
    "stdint": "static_assert(sizeof(uintptr_t) == 8 && UINT32_MAX == uint32_t(-1) && INT64_C(1) << 40 && INT8_MIN == -128);",
    "stdio": 'printf("%d", n);',
    "stdlib": "free(malloc(abs(n))); *y = n / float(RAND_MAX);",
    "string": "memset(y, 0, n);",
}
LIBRARY_USES = """
static_assert(std::is_same_v<std::make_unsigned_t<std::int8_t>, std::uint8_t>);
static_assert(std::numeric_limits<short>::max() == 32767 && std::clamp(5, 0, 2) == std::min(2, 3));
std::array<float, 2> a{y[0], y[1]};
std::swap(a[0], a[1]);
auto [first, second] = std::make_tuple(std::move(a[0]), std::size_t(n));
*y = std::exp(first) + std::abs(first) + std::abs(n) + std::isinf(first) + std::sqrt(n) + std::get<0>(std::pair(second, 1));
std::printf("%f", std::max(*y, std::fmaxf(first, 0)));
"""


def kernel(shop, prelude, body, **fields):
    source = shop.write("k.cu", f'{prelude}\nextern "C" __global__ void k(float* y, int n) {{\n{body}\n}}\n')
    return shop.spec(name="k", source=source, **fields)


def includes(names):
    return "".join(f"#include <{name}>\n" for name in names)


@pytest.mark.parametrize("spelling", ["{}.h", "c{}"])
def test_the_c_headers_compile_without_a_warning(shop, spelling):
    prelude = includes([*map(spelling.format, C_USES), "cuda_fp16.h"]) + "using namespace std;"
    assert shop.build(kernel(shop, prelude, "\n".join(C_USES.values()))).log == ""


def test_every_header_compiles_beside_the_others(shop):
    prelude = includes([*standard_headers.HEADERS, "cooperative_groups.h"])
    assert shop.build(kernel(shop, prelude, LIBRARY_USES)).log == ""


def test_using_namespace_std_leaves_the_math_functions_clear(shop):
    prelude = (
        includes(["algorithm", "cmath", "type_traits", "complex", "numeric", "iterator"])
        + "using namespace std;"
    )
    shop.build(
        kernel(
            shop,
            prelude,
            "*y = clamp(sqrt(*y), 0.f, fabs(y[1])) + min(n, 3) + is_same_v<int, uint> + gcd(n, 4);",
        )
    )
    shop.build(kernel(shop, includes(["type_traits"]), "static_assert(std::rank_v<int[1][2]> == 2);"))


@pytest.mark.parametrize(("using", "std"), [("", "std::"), ("using namespace std;", "")])
def test_the_math_functions_take_complex_numbers_too(shop, using, std):
    body = "@complex<float> z(y[0], y[1]); *y = @abs(@exp(z) * @pow(z, 2.f)) + @norm(@conj(z)) + @abs(@sqrt(y[2]));"
    assert shop.build(kernel(shop, includes(["cmath", "complex"]) + using, body.replace("@", std))).log == ""


def test_a_header_may_be_quoted_and_the_result_is_reused(shop):
    spec = kernel(shop, '#include "stdint.h"', C_USES["stdint"])
    assert (len(shop.build(spec).compiled), len(shop.build(spec).reused)) == (1, 1)


def test_names_that_nvcc_always_has_need_no_header_and_have_their_values(shop):
    body = (
        "y[0] = -INFINITY; ((double*)y)[1] = M_SQRT1_2; ((uint32_t*)y)[4] = INT_MAX; y[5] = std::floor(y[6]);"
    )
    (name,) = shop.build(kernel(shop, "#include <cuda_runtime.h>", body), "compute80").compiled
    ptx = (shop.root / name).read_text()
    bits = {int(number) % 2**64 for number in re.findall(r"-?\b\d{7,}", ptx)}
    bits |= {int(number, 16) for number in re.findall(r"\b0[fdx]([0-9A-F]{8,16})", ptx)}
    assert {number % 2**32 for number in bits} >= {0xFF800000, 2**31 - 1}
    assert struct.unpack("Q", struct.pack("d", 0.5**0.5))[0] in bits


def test_a_source_that_brings_its_own_definitions_keeps_them(shop):
    own = "#if __has_include(<stdint.h>)\n#error\n#endif\ntypedef unsigned long uint64_t;\n#define INFINITY 1e30f"
    shop.build(kernel(shop, own, "*y = INFINITY + uint64_t(n);"))
    shop.build(kernel(shop, "typedef long int64_t;", "static_assert(INFINITY > 3e38f); *y = NAN;"))
    folder = shop.write("include/math.h", "#define M_PI 3\n").parent
    shop.build(
        kernel(shop, includes(["math.h", "stdint.h"]), "static_assert(M_PI == 3);", include_dirs=[folder])
    )


@pytest.mark.parametrize("standard", ["c++11", "c++14"])
def test_an_older_standard_compiles_with_its_own_types(shop, standard):
    own = "typedef unsigned long long uint64_t;\ntypedef long int64_t;"
    spec = kernel(shop, own, "*y = uint64_t(n) + int64_t(n);", options=[f"--std={standard}"])
    assert len(shop.build(spec).compiled) == 1


@pytest.mark.parametrize(
    ("prelude", "body", "words"),
    [
        (includes(["stdint.h", "iostream"]), "", r"(?s)k\.cu:2:.*<iostream> is for host code.*<cstdio>"),
        (includes(["vector"]), "", "<array>"),
        ("", "*y = INFINITY * typo;", r'^[^"]*k\.cu:3: error: identifier "typo"'),
    ],
)
def test_what_cannot_work_is_named(shop, prelude, body, words):
    with pytest.raises(CompileError, match=words):
        shop.build(kernel(shop, prelude, body))


def test_every_header_of_the_standards_is_supplied_or_has_advice():
    c = "assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg"
    c += " stdbool stddef stdint stdio stdlib string tgmath time uchar wchar wctype"
    cpp = """algorithm any array atomic barrier bit bitset charconv chrono codecvt compare complex concepts
    condition_variable coroutine deque exception execution filesystem format forward_list fstream functional future
    initializer_list iomanip ios iosfwd iostream istream iterator latch limits list locale map memory memory_resource
    mutex new numbers numeric optional ostream queue random ranges ratio regex scoped_allocator semaphore set
    shared_mutex source_location span sstream stack stdexcept stop_token streambuf string string_view strstream
    syncstream system_error thread tuple type_traits typeindex typeinfo unordered_map unordered_set utility valarray
    variant vector version ATen/cuda/CUDAContext.h c10/cuda/CUDAGuard.h cublas_v2.h malloc.h"""
    names = [*cpp.split(), *(spelling.format(name) for name in c.split() for spelling in ("{}.h", "c{}"))]
    known = {name for name in names if name in standard_headers.HEADERS or standard_headers.advice_for(name)}
    assert set(names) - known == set()
    assert standard_headers.advice_for("my_ctype.h") == ""
