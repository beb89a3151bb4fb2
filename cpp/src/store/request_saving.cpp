// The end of a build: its plan or its program becomes an entry.
#include "abi/log.hpp"
#include "platform/folder.hpp"
#include "program/program.hpp"
#include "store/request.hpp"

using namespace tensoracle::core;

namespace {

// A refitted plan keeps its donor's idea of which constants are one weight.
void inherit_from(const tensoracle_entry& donor, Json& build) {
  const Json& earlier = donor.file.header().at("build");
  if (!build.contains("constants") || earlier.value("structure", Json()) != build.at("structure"))
    fail(TENSORACLE_INVALID_ARGUMENT, quote(donor.path),
         " is no refittable entry of this network's structure");
  build["refitted_from"] = donor.key();
  for (size_t index = 0; index < build.at("constants").size(); ++index)
    build["constants"][index]["memory"] = earlier.at("constants").at(index).at("memory");
}

}  // namespace

void tensoracle_request::check_saveable() const {
  if (phase_ != Phase::building || !network_)
    fail(TENSORACLE_BAD_STATE, "the plan is set from the build callback, after the network");
  for (const auto* sources : {&weight_digests_, &plugin_digests_, &graph_digests_}) {
    for (const SourceDigest& source : *sources) source.check_unchanged(declaration_.cache);
  }
}

void tensoracle_request::set_plan(std::string_view plan, const tensoracle_entry* donor) {
  check_saveable();
  if (plan.empty()) fail(TENSORACLE_BUILD_FAILED, "the plan is empty");
  // A refitted plan takes the memory that its donor's does.
  for (const char* size : {"activation_bytes", "weight_bytes"}) {
    const Json known =
        donor ? donor->file.header().at("build").value("notes", Json::object()) : Json::object();
    if (known.contains(size)) notes_[size] = known.at(size);
  }
  Json header = make_header();
  if (donor) inherit_from(*donor, header.at("build"));
  save(std::move(header), {{"plan", plan}});
}

void tensoracle_request::set_program(std::vector<Section> sections) {
  check_saveable();
  std::map<std::string, std::string_view> by_name;
  for (const Section& section : sections) {
    const bool is_taken =
        section.name == "plan" || section.name == "network" || starts_with(section.name, "sample/");
    if (is_taken || !by_name.emplace(section.name, section.bytes).second)
      fail(TENSORACLE_INVALID_ARGUMENT, "a program's section cannot be named ", quote(section.name));
  }
  const Program program = read_program([&](const std::string& name) {
    return by_name.count(name) ? std::optional(by_name.at(name)) : std::nullopt;
  });
  Json launches = Json::array();
  for (const auto& step : program.steps) {
    if (const auto* const launch = std::get_if<LaunchStep>(&step)) launches.push_back(launch->name);
  }
  notes_["activation_bytes"] = notes_.value("activation_bytes", uint64_t{0}) + program.activation_bytes;
  notes_["weight_bytes"] = notes_.value("weight_bytes", uint64_t{0}) + program.constant_bytes;
  Json header = make_header();
  header["build"]["program"] = {{"plans", program.steps.size() - launches.size()}, {"launches", launches}};
  save(std::move(header), std::move(sections));
}

void tensoracle_request::save(Json header, std::vector<Section> sections) {
  const std::string network =
      dump_json(record_.is_null() ? network_->record(Network::Values::digest) : record_);
  sections.push_back({"network", network});
  samples_.add_to(header, sections);
  try {
    make_cache_folder(declaration_.cache.folder, "engines");
    AtomicFile file(path());
    encode_engine_file(header, sections, [&](std::string_view bytes) { file.write(bytes); });
    // Read back before the rename, so that an older entry gives way only to a file that is known to be good.
    auto entry = std::make_unique<tensoracle_entry>(file.file().path(), declaration_.cache);
    file.commit();
    entry->path = path();
    built_ = std::move(entry);
  } catch (const Error& failure) {
    const std::string message =
        text(label(), " was built, but could not be saved as ", quote(path()), ": ", failure.what());
    if (!declaration_.will_load) throw Error(TENSORACLE_IO_ERROR, message, failure.kind);
    log_warning(message);
    std::vector<char> content;
    size_t size = 1 << 20;
    for (const Section& section : sections) size += section.bytes.size();
    content.reserve(size);
    encode_engine_file(header, sections, [&](std::string_view bytes) {
      content.insert(content.end(), bytes.begin(), bytes.end());
    });
    built_ = std::make_unique<tensoracle_entry>(std::move(content), declaration_.cache);
  }
}
