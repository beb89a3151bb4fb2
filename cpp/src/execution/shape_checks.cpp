#include "execution/shape_checks.hpp"

#include <algorithm>

#include "abi/log.hpp"
#include "cuda/device.hpp"
#include "execution/backend_calls.hpp"
#include "store/sample_check.hpp"
#include "store/stored_rows.hpp"

namespace tensoracle::core {
namespace {

// A wrong kernel is far off on any values. Rounding that is just over the limit, or one near tie in an
// argmax, must not take a shape out of service. So a shape gets a wider limit, and several sets of values.
constexpr double kShapeMargin = 2;
constexpr int kShapeAttempts = 3;
constexpr size_t kMostRememberedShapes = 65536;

std::string describe_extents(const tensoracle_signature& signature, const std::vector<Shape>& extents) {
  std::string words;
  for (size_t index = 0; index < extents.size(); ++index) {
    const TensorSpec& input = signature.tensors[index];
    if (!input.has_range()) continue;
    words += text(words.empty() ? "" : ", ", quote(shown_name(signature.tensors, input)), " ",
                  format_shape(extents[index]));
  }
  return words;
}

// Empty if every output passes.
template <class Judge>
std::string first_wrong_output(const tensoracle_signature& signature, const HostRun& run, Judge&& judge) {
  for (size_t index = signature.input_count; index < run.tensors.size(); ++index) {
    const Verdict verdict = judge(run.tensors[index]);
    if (!verdict.passed) return text("output ", quote(run.tensors[index].name), " ", verdict.words);
  }
  return "";
}

}  // namespace

class ShapeChecks::Basis {
 public:
  Basis(const tensoracle_source& given, int ordinal) : source(given), device(ordinal) {
    const Json samples = source.entry->file.header().value("samples", Json::array());
    has_references =
        std::any_of(samples.begin(), samples.end(), [](const Json& one) { return one.contains("rule"); });
  }
  ~Basis() {
    if (source.release) source.release(source.user);
  }
  Basis(const Basis&) = delete;
  Basis& operator=(const Basis&) = delete;

  // The failure, or "" for shapes that may run. Nothing if they have not been looked at.
  std::optional<std::string> recall(const std::string& tag) {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = known_.find(tag); found != known_.end()) return found->second;
    }
    // Another process may have checked them since.
    Verdicts stored = Verdicts::read(*source.entry, device);
    const std::lock_guard lock(mutex_);
    known_.merge(stored.shapes);
    const auto found = known_.find(tag);
    return found == known_.end() ? std::nullopt : std::optional(found->second);
  }

  void remember(const std::string& tag, const std::string& failure) {
    const std::lock_guard lock(mutex_);
    if (known_.size() >= kMostRememberedShapes) known_.clear();
    known_[tag] = failure;
  }

  // The failure, or "" for a pass. Nothing if there is no answer to compare with.
  std::optional<std::string> try_once(const tensoracle_signature& signature,
                                      const std::vector<Shape>& extents, int attempt, const Run& run) const {
    const std::optional<StoredRows> rows =
        has_live_weights(*source.entry) ? std::nullopt
                                        : StoredRows::find(source.entry->file, signature, extents, attempt);
    if (const std::optional<Sample> live = ask_source(signature, extents, attempt, rows.has_value())) {
      return first_wrong_output(
          signature, run(live->inputs(signature)), [&](const tensoracle_binding& found) {
            return live->contents.count(found.name)
                       ? judge(found, live->tensor(found.name), live->record, kShapeMargin)
                       : Verdict();
          });
    }
    if (!rows) return {};
    return first_wrong_output(signature, run(rows->inputs()), [&](const tensoracle_binding& found) {
      return rows->judge(found, kShapeMargin);
    });
  }

  std::optional<Sample> ask_source(const tensoracle_signature& signature, const std::vector<Shape>& extents,
                                   int attempt, bool has_stored_rows) const {
    if (!source.answer) return {};
    Json query = {{"inputs", Json::object()}, {"attempt", attempt}, {"has_stored_rows", has_stored_rows}};
    for (size_t index = 0; index < extents.size(); ++index)
      query["inputs"][signature.tensors[index].name] = extents[index];
    tensoracle_answer answer;
    BackendCalls::check(source.answer(source.user, dump_json(query).c_str(), &answer));
    if (!answer.sample) return {};
    check_sample_fits(*answer.sample, 0, signature.tensors, signature.profiles);
    answer.sample->draw_inputs();
    if (answer.sample->extents(signature) != extents)
      fail(TENSORACLE_INVALID_ARGUMENT, "the source answered at other shapes than it was asked for");
    return std::move(answer.sample);
  }

  const tensoracle_source source;
  const int device;
  bool has_references;

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> known_;
};

void ShapeChecks::set_source(const tensoracle_source& source, int device) {
  exchange(std::make_shared<Basis>(source, device));
}

std::shared_ptr<ShapeChecks::Basis> ShapeChecks::exchange(std::shared_ptr<Basis> basis) {
  const std::lock_guard lock(mutex_);
  return std::exchange(basis_, std::move(basis));
}

std::shared_ptr<ShapeChecks::Basis> ShapeChecks::basis() const {
  const std::lock_guard lock(mutex_);
  return basis_;
}

bool ShapeChecks::has_live_source() const {
  const std::shared_ptr<Basis> own = basis();
  return own && own->source.answer;
}

Sample ShapeChecks::answer_again(const tensoracle_signature& signature, const Sample& stored) const {
  const std::shared_ptr<Basis> own = basis();
  const std::vector<Shape> extents = stored.extents(signature);
  std::optional<Sample> live = own ? own->ask_source(signature, extents, 0, false) : std::nullopt;
  if (!live) {
    fail(TENSORACLE_SAMPLE_CHECK_FAILED,
         "an engine with live weights is checked against its module, which gave no answer to made-up inputs ",
         describe_extents(signature, extents));
  }
  return std::move(*live);
}

void ShapeChecks::require(const tensoracle_signature& signature, const std::vector<Shape>& extents,
                          bool specialized, const Run& run) const {
  const std::shared_ptr<Basis> own = basis();
  if (!own || !own->has_references || !signature.ranged()) return;
  const tensoracle_entry& entry = *own->source.entry;
  const std::string tag = shape_tag(extents, specialized);
  std::optional<std::string> failure = own->recall(tag);
  if (!failure) {
    read_json(TENSORACLE_CORRUPT_ENGINE, "the header of " + quote(entry.path), [&] {
      for (int attempt = 0; attempt < kShapeAttempts && failure != ""; ++attempt) {
        if (auto outcome = own->try_once(signature, extents, attempt, run)) failure = std::move(outcome);
        if (!failure) break;
      }
    });
    // Shapes that nothing could answer are left out of the file, for a process that has the source.
    if (failure) Verdicts::update(entry, own->device, [&](Verdicts& all) { all.shapes[tag] = *failure; });
    own->remember(tag, failure.value_or(""));
  }
  if (failure.value_or("").empty()) return;
  throw Error(TENSORACLE_SAMPLE_CHECK_FAILED,
              text("engine ", quote(entry.name()), " gives wrong answers on ",
                   cuda::gpu_kind(own->device).at("name").get<std::string>(), " for the inputs ",
                   describe_extents(signature, extents), ", so it does not run them: ", *failure,
                   " Other shapes still run, so you can also pad these to one of those."),
              "wrong_at_shape");
}

}  // namespace tensoracle::core
