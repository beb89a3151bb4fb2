// What a cubin, a fatbin or a PTX text really holds. Only the bytes are read; no GPU or toolkit is involved.
#pragma once

#include <vector>

#include "cubin/architecture.hpp"
#include "elf/bytes.hpp"

namespace tensoracle::core {

struct ParameterSlot {
  // A cubin knows only sizes. PTX usually also tells floating point from the rest.
  enum class Holds { unknown, integer, real };

  uint64_t offset = 0, size = 0;
  Holds holds = Holds::unknown;
};

struct KernelFacts {
  std::string symbol;
  std::vector<ParameterSlot> parameters;
  uint64_t registers = 0, shared_memory = 0, stack = 0;  // 0 for PTX
};

// The code for one architecture.
struct Module {
  Architecture architecture;
  std::vector<KernelFacts> kernels;
  bool compressed = false;  // a fatbin's member whose kernels only the driver can see
};

struct Image {
  std::string format;  // "cubin", "fatbin" or "ptx"
  std::vector<Module> modules;

  std::vector<Architecture> architectures() const;
};

Image read_image(Bytes bytes);

Module read_cubin(Bytes bytes);
Module read_ptx(Bytes bytes);

}  // namespace tensoracle::core
