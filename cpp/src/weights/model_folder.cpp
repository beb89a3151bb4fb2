#include "weights/model_folder.hpp"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>

#include "abi/json.hpp"
#include "abi/log.hpp"
#include "platform/folder.hpp"
#include "weights/safetensors.hpp"

namespace tensoracle::core {
namespace {

constexpr std::string_view kSuffix = ".safetensors";
using Names = std::set<std::string>;

bool is_standard_stem(std::string_view stem) { return stem == "model" || stem == "diffusion_pytorch_model"; }

// A name in parts. The tag, which may be a variant's, stands in any of these places:
//
//   model.fp16.safetensors
//   model.fp16-00001-of-00002.safetensors    model-00001-of-00002.fp16.safetensors
//   model.safetensors.index.fp16.json        model.safetensors.fp16.index.json
struct Checkpoint {
  enum Kind { whole, shard, index };

  std::string name, stem, tag;
  Kind kind = whole;

  bool is_standard() const { return is_standard_stem(stem); }
  // Other tags, as in "part.2.safetensors", need not mean a variant.
  bool has_usual_tag() const {
    const std::string word = tag.substr(0, tag.find_first_of("0123456789"));
    const bool type = word != tag && (word == "fp" || word == "bf" || word == "int" || word == "float");
    return type || tag == "bfloat16" || tag == "ema" || tag == "non_ema" || tag == "no_ema";
  }
};
using Checkpoints = std::vector<Checkpoint>;

bool erase_last(std::string& name, std::string_view part) {
  const size_t at = name.rfind(part);
  if (at != name.npos) name.erase(at, part.size());
  return at != name.npos;
}

bool erase_shard_number(std::string& name) {
  constexpr const char* digits = "0123456789";
  const size_t middle = name.rfind("-of-");
  if (middle == name.npos || middle == 0) return false;
  const size_t start = name.find_last_not_of(digits, middle - 1);
  if (start == name.npos || start == middle - 1 || name[start] != '-') return false;
  name.erase(start, std::min(name.find_first_not_of(digits, middle + 4), name.size()) - start);
  return true;
}

std::optional<Checkpoint> parse_name(const std::string& name) {
  Checkpoint found;
  found.name = name;
  std::string rest = name;
  if (name.front() == '.' || !erase_last(rest, kSuffix)) return {};
  if (ends_with(name, kSuffix)) {
    if (erase_shard_number(rest)) found.kind = Checkpoint::shard;
  } else if (ends_with(name, ".json") && erase_last(rest, ".json") && erase_last(rest, ".index")) {
    found.kind = Checkpoint::index;
  } else {
    return {};
  }
  // After a standard name all the rest is the tag, as in "model.v1.5". Another name may have dots of its own.
  const size_t dot = is_standard_stem(rest.substr(0, rest.find('.'))) ? rest.find('.') : rest.rfind('.');
  found.stem = rest.substr(0, dot);
  found.tag = dot == rest.npos ? "" : rest.substr(dot + 1);
  return found;
}

template <class Test>
Checkpoints those(const Checkpoints& candidates, Test test) {
  Checkpoints chosen;
  std::copy_if(candidates.begin(), candidates.end(), std::back_inserter(chosen), test);
  return chosen;
}

std::vector<std::string> names_of(const Checkpoints& candidates) {
  std::vector<std::string> names;
  for (const Checkpoint& candidate : candidates) names.push_back(candidate.name);
  return names;
}

Checkpoints of_variant(const Checkpoints& all, const std::string& folder, const std::string& variant) {
  const Checkpoints chosen = those(all, [&](const Checkpoint& one) { return one.tag == variant; });
  if (chosen.empty()) {
    fail(TENSORACLE_FILE_NOT_FOUND, quote(folder), " has no variant ", quote(variant), "; its weights are ",
         format_names(names_of(all)), ".");
  }
  return chosen;
}

// A variant with no plain form beside it is all that there is to take, and stays.
Checkpoints without_variants(const Checkpoints& all, const std::string& folder) {
  Names plain;
  for (const Checkpoint& one : all) {
    if (one.tag.empty()) plain.insert(one.stem);
  }
  const Checkpoints left = those(all, [&](const Checkpoint& one) {
    const bool variant = one.has_usual_tag() || (one.kind == Checkpoint::index && !one.tag.empty());
    return !variant || plain.count(one.stem) == 0;
  });
  std::map<std::string, std::string> tags;
  for (const Checkpoint& one : left) {
    if (!one.has_usual_tag() || tags.emplace(one.stem, one.tag).first->second == one.tag) continue;
    throw Error(TENSORACLE_BAD_WEIGHTS,
                text(quote(folder), " has only the variants ", quote(tags[one.stem]), " and ", quote(one.tag),
                     ". Choose one with variant=, or name its file."),
                "duplicate");
  }
  return left;
}

// None if the file cannot be read.
std::optional<Names> tensors_in(const std::string& path) {
  std::optional<Names> names;
  guard(nullptr, [&] {
    const Mapping mapping{File(path)};
    Names found;
    for (const StoredTensor& tensor : parse_safetensors(mapping.bytes(), path).tensors)
      found.insert(tensor.name);
    names = std::move(found);
  });
  return names;
}

bool overlap(const Names& some, const Names& others) {
  return std::any_of(some.begin(), some.end(), [&](const std::string& name) { return others.count(name); });
}

void warn_of_rivals(const std::string& folder, const Checkpoint& taken, const Checkpoints& rivals) {
  if (rivals.empty()) return;
  log_warning(quote(folder), " holds more than one checkpoint: ", quote(taken.name), " is taken, and not ",
              format_names(names_of(rivals)), ". Name the one that you mean, or remove the other.");
}

std::vector<std::string> choose_with_index(const std::string& folder, const Checkpoints& pool,
                                           const Checkpoints& indexes) {
  const Checkpoints standard = those(indexes, std::mem_fn(&Checkpoint::is_standard));
  if (indexes.size() > 1 && standard.size() != 1) {
    throw Error(TENSORACLE_BAD_WEIGHTS,
                text(quote(folder), " has several indexes (", format_names(names_of(indexes)),
                     "). Name the one to use."),
                "index");
  }
  const Checkpoint& index = standard.empty() ? indexes.front() : standard.front();
  Names shards, tensors;
  bool complete = false;
  guard(nullptr, [&] {
    for (const auto& [shard, promised] : read_index(folder + "/" + index.name)) {
      shards.insert(shard);
      tensors.insert(promised.begin(), promised.end());
    }
    complete = std::all_of(shards.begin(), shards.end(), [&](const std::string& shard) {
      return path_status(folder + "/" + shard).kind != PathKind::missing;
    });
  });
  const Checkpoints wholes = those(pool, [&](const Checkpoint& one) {
    const bool variant = index.tag.empty() && !one.tag.empty() && one.stem == index.stem;
    return one.kind == Checkpoint::whole && !variant && shards.count(one.name) == 0;
  });
  const auto resaved = [&](const Checkpoint& one) {
    return (one.stem == index.stem || one.is_standard()) && (one.tag.empty() || one.tag == index.tag);
  };
  for (const Checkpoint& whole : those(wholes, resaved)) {
    // Saving again removes the shards, and can leave their index.
    if (!complete) return {whole.name};
    // transformers looks for the whole file first, and diffusers for the index.
    if (whole.stem != "model") continue;
    warn_of_rivals(folder, whole, {index});
    return {whole.name};
  }
  Checkpoints rivals = those(indexes, [&](const Checkpoint& one) { return one.name != index.name; });
  for (const Checkpoint& whole : wholes) {
    // Mistral's own format names the same tensors differently.
    const bool known = resaved(whole) || whole.stem == "consolidated";
    if (known || overlap(tensors_in(folder + "/" + whole.name).value_or(Names()), tensors))
      rivals.push_back(whole);
  }
  if (complete) warn_of_rivals(folder, index, rivals);
  return {index.name};
}

// Files that add tensors to the standard one, such as a head, are taken with it. Those that repeat any are
// not.
std::vector<std::string> choose_beside(const std::string& folder, const Checkpoints& pool,
                                       const Checkpoint& main) {
  const std::optional<Names> tensors = tensors_in(folder + "/" + main.name);
  if (!tensors) return {main.name};
  Checkpoints taken, rivals;
  for (const Checkpoint& one : pool) {
    const std::optional<Names> own = one.name == main.name ? Names() : tensors_in(folder + "/" + one.name);
    const bool variant = one.stem == main.stem && one.tag != main.tag;
    if (own && !overlap(*own, *tensors)) {
      taken.push_back(one);
    } else if (!variant) {
      rivals.push_back(one);
    }
  }
  warn_of_rivals(folder, main, rivals);
  return names_of(taken);
}

// The file that config.json tells transformers to load, or "".
std::string configured_name(const std::string& folder) {
  std::string name;
  guard(nullptr, [&] {
    const std::string config = File(folder + "/config.json").read_all(kMaxSafetensorsHeader);
    name = parse_json(config, TENSORACLE_BAD_WEIGHTS, "config.json").value("transformers_weights", "");
  });
  return name;
}

[[noreturn]] void fail_empty(const std::string& folder, const std::vector<std::string>& names) {
  const char* advice = "";
  for (const std::string& name : names) {
    if (name == "model_index.json") advice = " It is a pipeline: name the folder of one of its models.";
    for (const char* suffix : {".bin", ".pt", ".pth", ".ckpt", ".distcp"}) {
      if (ends_with(name, suffix)) advice = " Convert its PyTorch checkpoint with `tensoracle convert`.";
    }
  }
  fail(TENSORACLE_FILE_NOT_FOUND, quote(folder), " has no .safetensors file.", advice);
}

}  // namespace

std::map<std::string, std::vector<std::string>> read_index(const std::string& path) {
  const std::string what = "the index " + quote(path);
  const Json index = parse_json(File(path).read_all(kMaxSafetensorsHeader), TENSORACLE_BAD_WEIGHTS, what);
  std::map<std::string, std::vector<std::string>> shards;
  read_json(TENSORACLE_BAD_WEIGHTS, what, [&] {
    for (const auto& [tensor, shard] : index.at("weight_map").get_ref<const Json::object_t&>()) {
      shards[shard.get<std::string>()].push_back(tensor);
    }
  });
  if (shards.empty()) throw Error(TENSORACLE_BAD_WEIGHTS, what + " names no shard.", "index");
  for (const auto& [shard, tensors] : shards) {
    if (starts_with(shard, "/") || ("/" + shard + "/").find("/../") != shard.npos ||
        shard.find('\0') != shard.npos) {
      throw Error(TENSORACLE_BAD_WEIGHTS,
                  text(what, " names the shard ", quote(shard), ", outside its folder."), "index");
    }
  }
  return shards;
}

std::vector<std::string> choose_from_folder(const std::string& folder, const std::string& variant) {
  const std::vector<std::string> names = list_folder(folder);
  Checkpoints all;
  for (const std::string& name : names) {
    if (std::optional<Checkpoint> found = parse_name(name)) all.push_back(std::move(*found));
  }
  if (all.empty()) fail_empty(folder, names);
  if (variant.empty() && all.size() > 1) {
    const std::string configured = configured_name(folder);
    const Checkpoints named = those(all, [&](const Checkpoint& one) { return one.name == configured; });
    if (!named.empty()) return names_of(named);
  }
  const Checkpoints pool = variant.empty() ? without_variants(all, folder) : of_variant(all, folder, variant);
  const Checkpoints indexes =
      those(pool, [](const Checkpoint& one) { return one.kind == Checkpoint::index; });
  if (!indexes.empty()) return choose_with_index(folder, pool, indexes);
  const Checkpoints standard = those(pool, [&](const Checkpoint& one) {
    return one.kind == Checkpoint::whole && one.is_standard() && one.tag == variant;
  });
  return standard.empty() || pool.size() == 1 ? names_of(pool)
                                              : choose_beside(folder, pool, standard.front());
}

}  // namespace tensoracle::core
