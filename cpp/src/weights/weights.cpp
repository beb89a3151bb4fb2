#include "weights/weights.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "abi/json.hpp"
#include "abi/structs.hpp"
#include "platform/folder.hpp"

using namespace tensoracle::core;

namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char character : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 0; i < to.size(); ++i) {
      const size_t best = std::min({row[i] + 1, row[i + 1] + 1, diagonal + (character != to[i])});
      diagonal = std::exchange(row[i + 1], best);
    }
  }
  return row.back();
}

[[noreturn]] void fail_missing(const std::vector<StoredTensor>& tensors, std::string_view wanted) {
  constexpr size_t compared = 256, suggested = 3;
  std::vector<std::pair<size_t, std::string_view>> ranked;
  for (const StoredTensor& tensor : tensors) {
    const std::string_view name = tensor.name;
    // The usual mistake is a prefix, such as "bert.", on one side only.
    const bool prefixed = ends_with(name, text(".", wanted)) || ends_with(wanted, text(".", name));
    ranked.emplace_back(prefixed ? 0 : edit_distance(wanted.substr(0, compared), name.substr(0, compared)),
                        name);
  }
  std::sort(ranked.begin(), ranked.end());
  std::vector<std::string> nearest;
  for (size_t i = 0; i < std::min(suggested, ranked.size()); ++i) nearest.emplace_back(ranked[i].second);
  fail(TENSORACLE_MISSING_TENSOR, "the weights have no tensor ", quote(wanted),
       nearest.empty() ? "; they are empty." : ". The nearest names are " + format_names(nearest) + ".");
}

}  // namespace

tensoracle_weights::tensoracle_weights(const std::vector<WeightFile>& files) {
  std::map<std::string, const WeightFile*> homes;
  for (const WeightFile& source : files) {
    const std::string& path = paths.emplace_back(source.path);
    const File file(path);
    const FileStamp stamp = file.stamp();
    if (!stamp.same_file(source.stamp) || stamp.size != source.stamp.size) fail_changed(path);
    Safetensors parsed = parse_safetensors(mappings_.emplace_back(file).bytes(), path);
    // An engine's key has neither the files' order nor their paths, so those cannot settle a disagreement.
    for (const auto& [key, value] : parsed.metadata) {
      std::string& kept = metadata.emplace(key, value).first->second;
      kept = std::min(kept, value);
    }
    for (StoredTensor& tensor : parsed.tensors) {
      if (const auto [home, added] = homes.emplace(tensor.name, &source); !added) {
        throw Error(TENSORACLE_BAD_WEIGHTS,
                    text("tensor ", quote(tensor.name), " is in both ", quote(home->second->path), " and ",
                         quote(path), ". Name only the files of one checkpoint."),
                    "duplicate");
      }
      tensors.push_back(std::move(tensor));
    }
    for (const std::string& name : source.promised) {
      if (homes.count(name)) continue;
      throw Error(
          TENSORACLE_BAD_WEIGHTS,
          text("the index puts tensor ", quote(name), " in ", quote(path), ", which does not have it."),
          "index");
    }
  }
  std::sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) { return a.name < b.name; });
}

const StoredTensor* tensoracle_weights::find(std::string_view name) const {
  const auto found =
      std::lower_bound(tensors.begin(), tensors.end(), name,
                       [](const StoredTensor& tensor, std::string_view key) { return tensor.name < key; });
  return found != tensors.end() && found->name == name ? &*found : nullptr;
}

const void* tensoracle_weights::aligned_data(const StoredTensor& tensor) const {
  const uintptr_t alignment = std::max(1u, tensoracle_dtype_bits(tensor.dtype) / 8);
  const void* data = tensor.bytes.data();
  const std::lock_guard lock(mutex_);
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0) {
    auto& copy = aligned_copies_[&tensor];
    if (!copy) {
      copy.reset(new std::byte[std::max(tensor.bytes.size(), alignment)]);
      std::memcpy(copy.get(), data, tensor.bytes.size());
    }
    data = copy.get();
  }
  // An empty tensor has the address of the one after it.
  const StoredTensor*& known = handed_out_[reinterpret_cast<uintptr_t>(data)];
  if (!known || known->bytes.empty()) known = &tensor;
  return data;
}

std::optional<tensoracle_weights::Place> tensoracle_weights::locate(std::string_view bytes) const {
  const auto start = reinterpret_cast<uintptr_t>(bytes.data());
  const std::lock_guard lock(mutex_);
  const auto after = handed_out_.upper_bound(start);
  if (bytes.empty() || after == handed_out_.begin()) return {};
  const auto& [address, tensor] = *std::prev(after);
  const size_t offset = start - address;
  if (offset > tensor->bytes.size() || bytes.size() > tensor->bytes.size() - offset) return {};
  return Place{tensor, offset};
}

bool tensoracle_weights::any_handed_out() const {
  const std::lock_guard lock(mutex_);
  return !handed_out_.empty();
}

tensoracle_status tensoracle_weights_open(const char* const* paths, size_t count,
                                          tensoracle_weights** weights, tensoracle_error** error) {
  return tensoracle_weights_open_variant(paths, count, nullptr, weights, error);
}

tensoracle_status tensoracle_weights_open_variant(const char* const* paths, size_t count, const char* variant,
                                                  tensoracle_weights** weights, tensoracle_error** error) {
  return guard(error, [&] {
    required(weights, "weights");
    std::vector<std::string> named;
    for (size_t i = 0; i < count; ++i) named.emplace_back(required(required(paths, "paths")[i], "a path"));
    *weights = new tensoracle_weights(find_weight_files(named, variant ? variant : ""));
  });
}

void tensoracle_weights_destroy(tensoracle_weights* weights) { delete weights; }

size_t tensoracle_weights_count(const tensoracle_weights* weights) {
  return weights ? weights->tensors.size() : 0;
}

const char* tensoracle_weights_name(const tensoracle_weights* weights, size_t index) {
  return index < tensoracle_weights_count(weights) ? weights->tensors[index].name.c_str() : nullptr;
}

int tensoracle_weights_contains(const tensoracle_weights* weights, const char* name) {
  return weights && name && weights->find(name);
}

tensoracle_status tensoracle_weights_get(const tensoracle_weights* weights, const char* name,
                                         tensoracle_weight* weight, tensoracle_error** error) {
  return guard(error, [&] {
    const StoredTensor* tensor = required(weights, "weights")->find(required(name, "name"));
    if (!tensor) fail_missing(weights->tensors, name);
    write_struct(weight, "weight",
                 {sizeof *weight, tensor->name.c_str(), weights->aligned_data(*tensor), tensor->bytes.size(),
                  tensor->shape.data(), static_cast<int32_t>(tensor->shape.size()), tensor->dtype});
  });
}

tensoracle_status tensoracle_weights_describe(const tensoracle_weights* weights,
                                              tensoracle_document** description, tensoracle_error** error) {
  return guard(error, [&] {
    required(description, "description");
    *description =
        make_document({{"files", required(weights, "weights")->paths}, {"metadata", weights->metadata}});
  });
}
