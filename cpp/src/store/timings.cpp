// TensorRT's timing cache, which the builds for one backend version and target share.
#include "abi/structs.hpp"
#include "store/request.hpp"
#include "store/side_file.hpp"

using namespace tensoracle::core;

namespace {

std::string saved_timings(const tensoracle_request& request) {
  const auto file = read_side_file(request.timings_path(false), "timings", true);
  return file ? std::string(file->section("data")) : "";
}

void save_timings(const tensoracle_request& request, const void* data, size_t size) {
  const std::string_view bytes(static_cast<const char*>(required(data, "data")), size);
  write_side_file(request.timings_path(true), "timings", Json::object(), bytes);
}

void build_with_timings(const tensoracle_request& request, const tensoracle_timing_callbacks& backend) {
  required(backend.attach, "the attach callback");
  required(backend.build, "the build callback");
  required(backend.merge, "the merge callback");
  const auto attach = [&](const std::string& content) {
    int32_t accepted = 0;
    check_callback(backend.attach(backend.user, content.data(), content.size(), &accepted), "attach");
    return accepted != 0;
  };
  const std::string saved = saved_timings(request);
  // Timings that the builder will not have are replaced by this build's.
  const bool attached = (!saved.empty() && attach(saved)) || attach("");
  int32_t built = 0;
  check_callback(backend.build(backend.user, &built), "build");
  if (!built || !attached) return;
  // Other processes may have added to the file meanwhile.
  const std::string latest = saved_timings(request);
  const void* merged = nullptr;
  size_t size = 0;
  check_callback(backend.merge(backend.user, latest.data(), latest.size(), &merged, &size), "merge");
  if (size) save_timings(request, merged, size);
}

}  // namespace

tensoracle_status tensoracle_request_build_with_timings(const tensoracle_request* request,
                                                        const tensoracle_timing_callbacks* callbacks,
                                                        tensoracle_error** error) {
  return guard(
      error, [&] { build_with_timings(*required(request, "request"), read_struct(callbacks, "callbacks")); });
}
