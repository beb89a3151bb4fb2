// A verified cubin bundle, held in memory: the bytes that were checked are the bytes that get loaded.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "kernel/signature.hpp"

namespace tensoracle::core {

inline constexpr const char* kManifestName = "bundle.json";

// What a spec declares about one variant of a kernel.
struct Declaration {
  std::string kernel, variant, symbol;
  Signature signature;
  std::vector<uint64_t> divisors;  // one power of two for each parameter; 1 where there is no rule
  uint32_t dynamic_shared_memory = 0;
};

// One entry of the manifest.
struct Cubin : Declaration {
  std::string file, sha256, format, architecture;
  uint64_t size = 0, registers = 0, shared_memory = 0;
  std::vector<Architecture> architectures;
  std::string bytes;
};

struct Bundle {
  std::string label;  // where it came from, for messages
  std::string digest, manifest;
  std::vector<Cubin> cubins;
};

// A file's content, or nothing if the bundle has no such file. A reader may stop after `limit` + 1 bytes.
using BundleReader = std::function<std::optional<std::string>(const std::string& name, uint64_t limit)>;

// Checks the manifest's text, and leaves each cubin's bytes empty.
Bundle parse_manifest(std::string manifest, const std::string& label);
// A manifest entry's declared fields, as JSON. Throws TENSORACLE_INVALID_ARGUMENT.
Declaration parse_declaration(std::string_view json);

Bundle read_bundle(const BundleReader& reader, const std::string& label);
Bundle open_bundle(const std::string& root);

// Checks that each readable module has the declared kernel, with the declared parameters.
void check_declaration(const Declaration& declaration, const Image& image, const Blame& blame);

// Checks that a shared library's bytes embed exactly this bundle.
void check_embedding(const Bundle& bundle, std::string_view library, const std::string& library_name);

}  // namespace tensoracle::core
