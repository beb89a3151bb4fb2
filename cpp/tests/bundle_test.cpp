#include "tensoracle/bundle.hpp"

#include <cmath>
#include <random>

#include "check.hpp"
#include "kernel/kernel.hpp"
#include "platform/folder.hpp"

using namespace tensoracle::core;
using tensoracle::kernel_argument;

namespace {

const std::string kStored = TENSORACLE_REPOSITORY "/packages/bundle/tests/data/bundle_v1";
const Blame kBlame{TENSORACLE_CORRUPT_CUBIN, "the input"};

// Exactly sized, so that the sanitizer sees a read past the end.
bool is_readable(std::string_view bytes) {
  const std::vector<char> exact(bytes.begin(), bytes.end());
  return tensoracle::test::failure_of([&] { read_image({{exact.data(), exact.size()}, kBlame}); }).empty();
}

std::string fatbin_of(const std::string& cubin) {
  std::string fatbin = std::string("\x50\xed\x55\xba\x01\0\x10", 7) + std::string(73, '\0') + cubin;
  const auto put = [&](size_t at, size_t value) {
    for (; value; value >>= 8) fatbin[at++] = static_cast<char>(value);
  };
  put(8, 64 + cubin.size());
  put(16, 2);
  put(20, 64);
  put(24, cubin.size());
  put(44, 80);
  return fatbin;
}

uint64_t packed(const char* type, kernel_argument value) {
  uint64_t slot = 0;
  pack_arguments("k", {{"a", type}}, &value, 1, &slot);
  return slot;
}

}  // namespace

TEST(damaged_gpu_code_is_read_or_refused_within_its_bounds) {
  const Bundle stored = open_bundle(kStored);
  std::mt19937 random(1);
  for (const std::string& code :
       {stored.cubins[1].bytes, stored.cubins[2].bytes, fatbin_of(stored.cubins[0].bytes)}) {
    CHECK(is_readable(code));
    int refused = 0;
    for (int round = 0; round < 3000; ++round) {
      std::string damaged = code.substr(0, round % 4 ? code.size() : 1 + random() % code.size());
      for (int edit = 0; edit < 6; ++edit) damaged[random() % damaged.size()] = static_cast<char>(random());
      refused += !is_readable(damaged);
    }
    CHECK(refused > 0 && refused < 3000);
  }
}

TEST(a_cubin_of_cuda_12_keeps_its_architecture_in_the_low_byte) {
  std::string cubin = open_bundle(kStored).cubins[0].bytes;
  cubin[8] = 7;
  cubin.replace(48, 4, "\x5a\x0d\x5a\0", 4);
  CHECK(read_cubin({cubin, kBlame}).architecture.name() == "sm90a");
}

TEST(ptx_parameters_are_laid_out_with_their_alignment) {
  const Module module = read_ptx({R"(.version 8.0 .target sm_90a, debug // .entry no(
      .entry k(.param .u8 a, .param .align 16 .b8 b[20], .param .u64 .ptr .global .align 1 c, .param .f32 d) {})",
                                  kBlame});
  CHECK(module.architecture.name() == "compute90a" && module.kernels.size() == 1);
  std::string layout;
  for (const ParameterSlot& slot : module.kernels[0].parameters)
    layout += text(slot.offset, "+", slot.size, " ");
  CHECK(layout == "0+1 16+20 40+8 48+4 ");
}

TEST(every_16_bit_float_survives_and_ties_go_to_even) {
  for (const int mantissa_bits : {10, 7}) {
    const int bias = mantissa_bits == 10 ? 15 : 127, one = 1 << mantissa_bits;
    const auto value_of = [&](int bits) {
      const int exponent = bits / one;
      return std::ldexp(bits % one + (exponent ? one : 0), std::max(exponent, 1) - bias - mantissa_bits);
    };
    for (int bits = 0; bits < (2 * bias + 1) * one; ++bits) {
      CHECK(round_to_16_bits(-value_of(bits), mantissa_bits) == (bits | 0x8000));
      CHECK(round_to_16_bits((value_of(bits) + value_of(bits + 1)) / 2, mantissa_bits) == bits + bits % 2);
    }
  }
  CHECK(round_to_16_bits(NAN, 10) == 0x7e00 && round_to_16_bits(1e300, 7) == 0x7f80);
}

TEST(arguments_are_converted_only_if_they_fit) {
  CHECK(packed("i8", -128) == static_cast<uint64_t>(-128) && packed("u8", 255) == 255);
  CHECK(packed("u64", UINT64_MAX) == UINT64_MAX && packed("bool", true) == 1);
  CHECK(packed("fp32", 1) == 0x3f800000 && packed("fp16", 1.0f) == 0x3c00 && packed("bf16", -2) == 0xc000);
  CHECK_FAILS(packed("i8", -129), "does not fit");
  CHECK_FAILS(packed("i8", 128), "does not fit");
  CHECK_FAILS(packed("u64", -1), "does not fit");
  CHECK_FAILS(packed("i64", UINT64_MAX), "does not fit");
  CHECK_FAILS(packed("bool", 2), "does not fit");
  CHECK_FAILS(packed("fp16", 65520), "does not fit");
  double elements[1];
  CHECK(packed("*void", elements) == reinterpret_cast<uintptr_t>(elements));
  CHECK_FAILS(packed("*fp32", elements), "an array of float64");
}

TEST(an_old_driver_is_named_as_the_cause) {
  CHECK(old_driver_advice(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 13000).find("too old: it supports CUDA 13.0") !=
        std::string::npos);
  CHECK(old_driver_advice(CUDA_ERROR_INVALID_IMAGE, 12040).find("CUDA 12.4. Install driver 580") !=
        std::string::npos);
  CHECK(old_driver_advice(CUDA_ERROR_INVALID_IMAGE, 13000).empty());
}

TEST(a_kernel_outlives_its_bundle_in_cpp) {
  const tensoracle::kernel scale = tensoracle::load_bundle(kStored)["scale"];
  alignas(16) float y[8];
  CHECK(scale.select(86, +y, 2.0f, 8).string("/variant") == "n4_y16");
  CHECK(scale.select(86, y + 1, 2.0f, 4).string("/variant") == "generic");
  std::string message;
  try {
    scale.launch({1, {32, 2}}, y, 2.0f);
  } catch (const tensoracle::error& failure) {
    message = failure.kind();
  }
  CHECK(message == "count");
}

TEST(a_bundle_is_read_through_a_callback_whose_exception_reaches_the_caller) {
  std::string held;
  const auto read = [&](const char* name, uint64_t limit) {
    return std::optional<std::string_view>(held = File(kStored + "/" + name).read_all(limit));
  };
  CHECK(tensoracle::bundle(read, "copy").digest() == tensoracle::inspect_bundle(kStored));
  CHECK_FAILS(tensoracle::bundle([&](const char*, uint64_t limit) { return read("absent", limit); }, "copy"),
              "absent");
}
