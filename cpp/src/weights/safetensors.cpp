#include "weights/safetensors.hpp"

#include <algorithm>
#include <cstring>

#include "abi/json.hpp"
#include "platform/folder.hpp"

namespace tensoracle::core {
namespace {

template <class... Parts>
[[noreturn]] void refuse_weights(const char* kind, const std::string& path, const Parts&... parts) {
  throw Error(TENSORACLE_BAD_WEIGHTS, text(quote(path), " ", parts...), kind);
}

void refuse_other_formats(std::string_view content, const std::string& path) {
  if (content.empty()) refuse_weights("empty", path, "is empty. Download or save it again.");
  // A header's size can begin with any of the signatures below; the brace after it tells them apart.
  const size_t first = content.find_first_not_of(" \t\r\n", 8);
  const bool brace = first != content.npos && content[first] == '{';
  if (brace && content.substr(4, 4) == std::string_view("\0\0\0\0", 4)) return;
  if (starts_with(content, "version https://git-lfs")) {
    refuse_weights("lfs_pointer", path,
                   "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.");
  }
  const bool pickle = content.size() > 1 && content[0] == '\x80' && content[1] >= 2 && content[1] <= 5;
  if (starts_with(content, "PK\x03\x04") || pickle) {
    refuse_weights("pytorch", path, "is a PyTorch checkpoint (or another zip or pickle), not safetensors. ",
                   "Convert it with `tensoracle convert`.");
  }
  if (starts_with(content, "GGUF")) refuse_weights("foreign", path, "is a GGUF file, not safetensors.");
  if (starts_with(content, "<!") || starts_with(content, "<html") || starts_with(content, "<?xml")) {
    refuse_weights("foreign", path, "is a web page, not safetensors. The download probably failed.");
  }
  if (first != content.npos && !brace) refuse_weights("foreign", path, "is not a safetensors file.");
}

std::string_view header_of(std::string_view content, const std::string& path) {
  uint64_t size = 0;
  if (content.size() >= sizeof size) std::memcpy(&size, content.data(), sizeof size);
  if (size > kMaxSafetensorsHeader) {
    refuse_weights("limit", path, "declares a header of ", size, " bytes; the limit is ",
                   kMaxSafetensorsHeader, ".");
  }
  if (content.size() < sizeof size + size) {
    refuse_weights("truncated", path, "is incomplete: it ends inside its header. Download or save it again.");
  }
  const std::string_view header = content.substr(sizeof size, size);
  if (!header.empty() && header.back() == '\0') {
    refuse_weights("padding", path,
                   "has invalid header padding: NUL bytes, where the format requires spaces.");
  }
  return header;
}

struct Placed {
  StoredTensor tensor;
  uint64_t begin, end;
};

Placed read_tensor(const std::string& name, const Json& fields, const std::string& path) {
  const auto numbers = [&](const char* field) {
    const auto found = fields.find(field);
    const auto is_size = [](const Json& item) {
      return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
    };
    if (found == fields.end() || !found->is_array() || !std::all_of(found->begin(), found->end(), is_size)) {
      refuse_weights("malformed", path, "gives tensor ", quote(name), " no valid ", field, ".");
    }
    return found->get<Shape>();
  };
  const Shape shape = numbers("shape"), offsets = numbers("data_offsets");
  if (name.find('\0') != name.npos)
    refuse_weights("malformed", path, "has a NUL in the tensor name ", quote(name), ".");
  if (shape.size() > kMaxWeightRank) {
    refuse_weights("limit", path, "gives tensor ", quote(name), " ", shape.size(),
                   " dimensions; the limit is ", kMaxWeightRank, ".");
  }
  const std::string type = fields.at("dtype");
  const tensoracle_dtype dtype = tensoracle_dtype_from_name(type.c_str());
  if (const char* known = tensoracle_dtype_safetensors_name(dtype); !known || type != known) {
    refuse_weights("dtype", path, "gives tensor ", quote(name), " the unknown type ", quote(type), ".");
  }
  const std::optional<uint64_t> bits = bit_count(shape, dtype);
  if (offsets.size() != 2 || offsets[0] > offsets[1] || !bits || *bits % 8 != 0 ||
      *bits / 8 != static_cast<uint64_t>(offsets[1] - offsets[0])) {
    refuse_weights("size", path, "gives tensor ", quote(name), " the offsets ", format_shape(offsets),
                   ", which do not hold ", type, " ", format_shape(shape), ".");
  }
  return {{name, dtype, shape, {}}, static_cast<uint64_t>(offsets[0]), static_cast<uint64_t>(offsets[1])};
}

}  // namespace

Safetensors parse_safetensors(std::string_view content, const std::string& path) {
  refuse_other_formats(content, path);
  const std::string_view header = header_of(content, path), data = content.substr(8 + header.size());
  const std::string what = "the header of " + quote(path);
  const Json root = parse_json(header, TENSORACLE_BAD_WEIGHTS, what);

  Safetensors result;
  std::vector<Placed> placed;
  read_json(TENSORACLE_BAD_WEIGHTS, what, [&] {
    for (const auto& [name, fields] : root.get_ref<const Json::object_t&>()) {
      if (name != "__metadata__") {
        placed.push_back(read_tensor(name, fields, path));
      } else if (!fields.is_null()) {
        fields.get_to(result.metadata);
      }
    }
  });

  std::sort(placed.begin(), placed.end(), [](const Placed& a, const Placed& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  uint64_t end = 0;
  for (const Placed& item : placed) {
    if (item.begin != end) {
      refuse_weights("layout", path,
                     item.begin < end ? "has overlapping tensors at " : "has a gap before tensor ",
                     quote(item.tensor.name), ".");
    }
    end = item.end;
  }
  if (end > data.size()) {
    refuse_weights("truncated", path, "is incomplete: its header describes ", end, " bytes of tensors, and ",
                   data.size(), " are there. Download or save it again.");
  }
  if (end < data.size()) {
    refuse_weights("trailing", path, "has ", data.size() - end,
                   " trailing bytes after its last tensor. Download or save it again.");
  }
  for (Placed& item : placed) {
    item.tensor.bytes = data.substr(item.begin, item.end - item.begin);
    result.tensors.push_back(std::move(item.tensor));
  }
  return result;
}

}  // namespace tensoracle::core
