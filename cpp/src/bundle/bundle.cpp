#include "bundle/bundle.hpp"

#include <algorithm>
#include <filesystem>
#include <map>

#include "digest/sha256.hpp"
#include "elf/elf.hpp"
#include "platform/folder.hpp"

namespace tensoracle::core {
namespace {

constexpr uint64_t kMaxManifestSize = 16 << 20;

// The generated bundle.cpp exports these, each followed by a digest. Since a name then fixes the content, two
// libraries in one process cannot bind to each other's bytes by mistake.
constexpr std::string_view kCubinPrefix = "tensoracle_cubin_", kManifestPrefix = "tensoracle_manifest_";

const KernelFacts& find_kernel(const Module& module, const std::string& symbol, const Blame& blame) {
  std::string present;
  for (const KernelFacts& kernel : module.kernels) {
    if (kernel.symbol == symbol) return kernel;
    if (present.size() < 1000) present += (present.empty() ? "" : ", ") + quote(kernel.symbol);
  }
  blame("symbol", "has no kernel ", quote(symbol), "; it has ", present.empty() ? "none" : present);
}

// A family's cubin (sm100f) is not marked as such, and runs wherever the plain one does.
std::string binary_names(std::vector<Architecture> architectures) {
  for (Architecture& architecture : architectures) {
    if (!architecture.ptx && architecture.suffix == 'f') architecture.suffix = 0;
  }
  return architecture_names(architectures);
}

void verify(const Cubin& cubin, const std::string& what) {
  const Blame corrupt{TENSORACLE_CORRUPT_CUBIN, what};
  const auto expect = [&](const char* kind, uint64_t found, const char* unit, uint64_t listed) {
    if (found != listed) corrupt(kind, "has ", found, " ", unit, "; the manifest says ", listed);
  };
  expect("size", cubin.bytes.size(), "bytes", cubin.size);
  if (const std::string found = sha256_hex(cubin.bytes); found != cubin.sha256) {
    corrupt("digest", "has the SHA-256 digest ", found, "; the manifest says ", quote(cubin.sha256));
  }
  const Image image = read_image({cubin.bytes, corrupt});
  if (image.format != cubin.format) {
    corrupt("format", "has the format '", image.format, "'; the manifest says ", quote(cubin.format));
  }
  if (binary_names(image.architectures()) != binary_names(cubin.architectures)) {
    Blame{TENSORACLE_CUBIN_ARCHITECTURE, what}("architecture", "is for ",
                                               architecture_names(image.architectures()),
                                               "; the manifest says ", cubin.architecture);
  }
  check_declaration(cubin, image, corrupt);
  const KernelFacts facts =
      image.format == "cubin" ? find_kernel(image.modules[0], cubin.symbol, corrupt) : KernelFacts();
  expect("registers", facts.registers, "registers a thread", cubin.registers);
  expect("shared_memory", facts.shared_memory, "bytes of static shared memory", cubin.shared_memory);
}

}  // namespace

void check_declaration(const Declaration& declaration, const Image& image, const Blame& blame) {
  for (const Module& module : image.modules) {
    if (module.compressed) continue;
    const KernelFacts& kernel = find_kernel(module, declaration.symbol, blame);
    if (const std::string difference = layout_difference(declaration.signature, kernel.parameters);
        !difference.empty()) {
      blame("signature", "does not match the signature of kernel ", quote(declaration.kernel), " ",
            describe(declaration.signature), ": ", difference);
    }
  }
}

Bundle read_bundle(const BundleReader& reader, const std::string& label) {
  const Blame blame{TENSORACLE_BAD_BUNDLE, quote(label)};
  std::optional<std::string> manifest = reader(kManifestName, kMaxManifestSize);
  if (!manifest) blame("no_manifest", "is not a bundle: it has no ", kManifestName);
  if (manifest->size() > kMaxManifestSize)
    blame("limit", "has a manifest of over ", kMaxManifestSize, " bytes");
  Bundle bundle = parse_manifest(std::move(*manifest), label);
  for (Cubin& cubin : bundle.cubins) {
    const std::string what = text(quote(cubin.file), " in ", quote(label));
    std::optional<std::string> bytes = reader(cubin.file, cubin.size);
    if (!bytes)
      Blame{TENSORACLE_MISSING_CUBIN, what}("missing", "is missing, although the manifest lists it");
    if (bytes->size() > cubin.size) {
      Blame{TENSORACLE_CORRUPT_CUBIN, what}("size", "is longer than the ", cubin.size,
                                            " bytes that the manifest says");
    }
    cubin.bytes = std::move(*bytes);
    verify(cubin, what);
  }
  return bundle;
}

Bundle open_bundle(const std::string& root) {
  const PathKind kind = path_status(root).kind;
  if (kind == PathKind::missing) fail(TENSORACLE_FILE_NOT_FOUND, "there is no bundle folder ", quote(root));
  if (kind == PathKind::file && name_of(root) == kManifestName) return open_bundle(parent_of(root));
  const Blame blame{TENSORACLE_BAD_BUNDLE, quote(root)};
  if (kind != PathKind::folder)
    blame("no_manifest", "is not a bundle: a bundle is a folder with a ", kManifestName);

  const std::string inside = std::filesystem::canonical(expand_home(root)) / "";
  const auto read = [&](const std::string& name, uint64_t limit) -> std::optional<std::string> {
    const PathKind found = path_status(inside + name).kind;
    if (found == PathKind::missing) return std::nullopt;
    if (found != PathKind::file) blame("path", "has a ", quote(name), " that is not a regular file");
    const std::string real = std::filesystem::canonical(inside + name);
    if (!starts_with(real, inside)) blame("path", "has a link, ", quote(name), ", that leaves the bundle");
    const File file(real);
    std::string bytes(std::min(file.stamp().size, limit + 1), '\0');
    file.read(0, bytes.data(), bytes.size());
    return bytes;
  };
  return read_bundle(read, root);
}

void check_embedding(const Bundle& bundle, std::string_view library, const std::string& library_name) {
  const Blame blame{TENSORACLE_PLUGIN_BUNDLE_MISMATCH, text("the plugin library ", quote(library_name))};
  const Elf elf({library, blame});
  std::map<std::string, std::string_view> embedded;
  for (const ElfSymbol& symbol : elf.exports()) {
    if (starts_with(symbol.name, kCubinPrefix) || starts_with(symbol.name, kManifestPrefix)) {
      embedded.emplace(symbol.name, elf.loaded_bytes(symbol));
    }
  }
  if (embedded.empty()) blame("missing", "exports no embedded cubins. Link the bundle's bundle.cpp into it.");

  const char* advice = ". Build the library again from this bundle's bundle.cpp.";
  std::map<std::string, std::string_view> unlisted = embedded;
  const auto take = [&](std::string_view prefix, const std::string& digest, const std::string& file) {
    const auto found = embedded.find(text(prefix, digest));
    if (found == embedded.end())
      blame("missing", "does not embed ", quote(file), " of ", quote(bundle.label), advice);
    unlisted.erase(found->first);
    return found->second;
  };
  for (const Cubin& cubin : bundle.cubins) {
    if (take(kCubinPrefix, cubin.sha256, cubin.file) != cubin.bytes) {
      blame("changed", "embeds a changed copy of ", quote(cubin.file), advice);
    }
  }
  // Digests are compared, not text: a checkout may have changed the manifest's line endings.
  const std::string manifest(take(kManifestPrefix, bundle.digest, kManifestName));
  std::string digest;
  guard(nullptr, [&] { digest = parse_manifest(manifest, library_name).digest; });
  if (digest != bundle.digest) blame("changed", "embeds a changed copy of ", kManifestName, advice);
  if (!unlisted.empty()) {
    blame("extra", "also embeds ", quote(unlisted.begin()->first), ", which the bundle does not list",
          advice);
  }
}

}  // namespace tensoracle::core
