// bundle.json, as described in docs/bundle.md.
#include <algorithm>
#include <map>
#include <set>

#include "abi/json.hpp"
#include "bundle/bundle.hpp"
#include "digest/sha256.hpp"

namespace tensoracle::core {
namespace {

constexpr uint64_t kSchemaVersion = 1;
constexpr uint64_t kMaxCubinSize = 256 << 20, kMaxBundleSize = 2ull << 30;

uint64_t natural(const Json& value, uint64_t largest, const std::string& what) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > largest) {
    fail(TENSORACLE_INVALID_ARGUMENT, what, " is ", quote(dump_json(value)),
         "; expected a whole number from 0 to ", largest);
  }
  return value.get<uint64_t>();
}

std::string word(const Json& value, const char* what) {
  const auto name = value.get<std::string>();
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
  };
  if (name.empty() || name.size() > 96 || !std::all_of(name.begin(), name.end(), allowed)) {
    fail(TENSORACLE_INVALID_ARGUMENT, what, " is named ", quote(name),
         "; use 1 to 96 letters, digits and underscores");
  }
  return name;
}

Declaration declaration_from(const Json& entry) {
  Declaration declared;
  declared.kernel = word(entry.at("kernel"), "a kernel");
  declared.symbol = entry.at("symbol").get<std::string>();
  declared.dynamic_shared_memory =
      static_cast<uint32_t>(natural(entry.at("dynamic_shared_memory"), 1 << 20, "the dynamic shared memory"));

  std::map<std::string, size_t> positions;
  for (const Json& pair : entry.at("signature").get_ref<const Json::array_t&>()) {
    const std::string name = word(pair.at(0), "an argument");
    if (!positions.emplace(name, positions.size()).second) {
      fail(TENSORACLE_INVALID_ARGUMENT, "the signature names ", quote(name), " twice");
    }
    declared.signature.emplace_back(name, pair.at(1).get<std::string>());
  }
  if (positions.size() > kMaxParameters) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the signature has ", positions.size(), " arguments; the limit is ",
         kMaxParameters);
  }

  declared.divisors.assign(positions.size(), 1);
  for (const auto& [name, value] : entry.at("divisible_by").get_ref<const Json::object_t&>()) {
    const std::string rule = text("divisible_by for ", quote(name));
    const auto position = positions.find(name);
    if (position == positions.end()) {
      fail(TENSORACLE_INVALID_ARGUMENT, rule, " names no argument of ", describe(declared.signature));
    }
    const Parameter& parameter = declared.signature[position->second];
    if (!parameter.pointer && !parameter.is_integer()) {
      fail(TENSORACLE_INVALID_ARGUMENT, rule, " is on a ", parameter.type,
           "; rules are for pointers and integers");
    }
    const uint64_t divisor = natural(value, uint64_t{1} << 32, rule);
    if (divisor == 0 || (divisor & (divisor - 1))) {
      fail(TENSORACLE_INVALID_ARGUMENT, rule, " is ", divisor, "; it must be a power of two");
    }
    declared.divisors[position->second] = divisor;
  }
  declared.variant = word(entry.at("variant"), "a variant");
  return declared;
}

bool stays_inside(const std::string& path) {
  const std::string fenced = "/" + path + "/";
  const auto odd = [](char c) { return static_cast<unsigned char>(c) < ' ' || c == '\\' || c == ':'; };
  return fenced.find("//") == std::string::npos && fenced.find("/./") == std::string::npos &&
         fenced.find("/../") == std::string::npos && std::none_of(path.begin(), path.end(), odd);
}

Cubin cubin_from(const Json& entry, const Blame& blame) {
  Cubin cubin;
  static_cast<Declaration&>(cubin) = declaration_from(entry);
  cubin.file = entry.at("file").get<std::string>();
  if (!stays_inside(cubin.file))
    blame("path", "lists ", quote(cubin.file), ", which is not a path inside the bundle");
  cubin.sha256 = entry.at("sha256").get<std::string>();
  cubin.format = entry.at("format").get<std::string>();
  cubin.architecture = entry.at("architecture").get<std::string>();
  cubin.size = natural(entry.at("size"), UINT64_MAX, "a size");
  cubin.registers = natural(entry.at("registers"), UINT32_MAX, "a register count");
  cubin.shared_memory = natural(entry.at("shared_memory"), UINT32_MAX, "the shared memory");
  if (cubin.size > kMaxCubinSize) {
    blame("limit", "lists ", quote(cubin.file), " with ", cubin.size, " bytes; the limit is ", kMaxCubinSize);
  }
  for (size_t start = 0; start <= cubin.architecture.size();) {
    const size_t end = std::min(cubin.architecture.find('+', start), cubin.architecture.size());
    const auto parsed = Architecture::parse(std::string_view(cubin.architecture).substr(start, end - start));
    if (!parsed) blame("malformed", "lists the unknown architecture ", quote(cubin.architecture));
    cubin.architectures.push_back(*parsed);
    start = end + 1;
  }
  return cubin;
}

// A launch must be able to choose among a kernel's entries from the arguments and the GPU alone.
void check_consistency(const std::vector<Cubin>& cubins, const Blame& blame) {
  std::set<std::string> files{kManifestName};
  std::set<std::tuple<std::string, std::vector<uint64_t>, std::string>> choices;
  std::map<std::string, const Cubin*> by_kernel, by_variant;
  uint64_t total = 0;
  for (const Cubin& cubin : cubins) {
    const std::string kernel = quote(cubin.kernel);
    const Signature& first = by_kernel.emplace(cubin.kernel, &cubin).first->second->signature;
    if (first != cubin.signature) {
      blame("signature", "gives the kernel ", kernel, " two signatures, ", describe(first), " and ",
            describe(cubin.signature), "; variants may differ only in their rules");
    }
    if (!choices.emplace(cubin.kernel, cubin.divisors, architecture_names(cubin.architectures)).second) {
      blame("duplicate", "lists the kernel ", kernel, " twice for ", cubin.architecture,
            " with the same rules");
    }
    if (by_variant.emplace(cubin.kernel + " " + cubin.variant, &cubin).first->second->divisors !=
        cubin.divisors) {
      blame("duplicate", "has two variants of the kernel ", kernel, " named ", quote(cubin.variant));
    }
    if (!files.insert(cubin.file).second) blame("duplicate", "lists ", quote(cubin.file), " twice");
    if ((total += cubin.size) > kMaxBundleSize)
      blame("limit", "lists more than ", kMaxBundleSize, " bytes of cubins");
  }
}

}  // namespace

Declaration parse_declaration(std::string_view json) {
  const std::string what = "the declaration";
  const Json entry = parse_json(json, TENSORACLE_INVALID_ARGUMENT, what);
  return read_json(TENSORACLE_INVALID_ARGUMENT, what, [&] { return declaration_from(entry); });
}

Bundle parse_manifest(std::string manifest, const std::string& label) {
  const Blame blame{TENSORACLE_BAD_BUNDLE, text("the manifest of ", quote(label))};
  Json root = parse_json(manifest, blame.status, blame.what);
  Bundle bundle{label, "", std::move(manifest), {}};
  try {
    read_json(blame.status, blame.what, [&] {
      const uint64_t version = natural(root.at("schema_version"), UINT64_MAX, "schema_version");
      if (version != kSchemaVersion) {
        blame("version", "has schema version ", version, "; this tensoracle reads version ", kSchemaVersion,
              ". Upgrade tensoracle, or build the bundle again.");
      }
      for (const Json& entry : root.at("cubins").get_ref<const Json::array_t&>()) {
        bundle.cubins.push_back(cubin_from(entry, blame));
      }
      bundle.digest = root.at("digest").get<std::string>();
    });
  } catch (const Error& failure) {
    if (failure.status != TENSORACLE_INVALID_ARGUMENT) throw;
    blame("malformed", "is malformed: ", failure.what());
  }
  if (bundle.cubins.empty()) blame("malformed", "lists no cubins");
  check_consistency(bundle.cubins, blame);
  root.erase("digest");
  if (sha256_hex(dump_json(root)) != bundle.digest) {
    blame("digest", "does not match its own digest: it was changed after the build. Build the bundle again.");
  }
  return bundle;
}

}  // namespace tensoracle::core
