// Uses of the C++ SDK. `scenarios NAME PATH` runs one, and prints what it saw as JSON for a test to judge.
#include <sys/wait.h>
#include <unistd.h>

#include <tensoracle/builder.hpp>
#include <thread>

namespace {

using namespace nvinfer1;
using tensoracle::builder_options, tensoracle::constant_pool, tensoracle::range, tensoracle::tensor,
    tensoracle::weights_view;
using tensoracle::detail::json;

json::object report;
std::string path;

void attempt(const std::string& label, const std::function<void()>& body) {
  try {
    body();
    report[label] = "no error";
  } catch (const tensoracle::error& failure) {
    report[label] = std::to_string(failure.status()) + ": " + failure.what();
  }
}

void note(const tensoracle::entry& entry) {
  report.merge(json::object{
      {"key", entry.key}, {"built", entry.built}, {"reason", entry.reason}, {"path", entry.path}});
}

void finish(INetworkDefinition& network, ILayer* layer, const char* name = "y") {
  layer->getOutput(0)->setName(name);
  network.markOutput(*layer->getOutput(0));
}

// y = x * scale + (10, 20, 30, 40)
void affine(INetworkDefinition& network, const weights_view&, constant_pool& constants) {
  ITensor& x = *network.addInput("x", DataType::kFLOAT, Dims2{-1, 4});
  ITensor& scaled =
      *network.addElementWise(x, constants.add("scale"), ElementWiseOperation::kPROD)->getOutput(0);
  std::vector<float> shift{10, 20, 30, 40};
  ITensor& row = constants.add(tensor({1, 4}, shift));
  shift.assign(4, -1);
  finish(network, network.addElementWise(scaled, row, ElementWiseOperation::kSUM));
}

builder_options affine_options() {
  builder_options options;
  options.name = "affine";
  options.graph_version = "1";
  options.weights = {path};
  options.inputs["x"] = range({1, 4}, {2, 4}, {8, 4});
  options.more_profiles = {{{"x", range({16, 4}, {16, 4}, {32, 4})}}};
  return options;
}

tensor rows(int64_t count, float value) { return {{count, 4}, std::vector<float>(size_t(count) * 4, value)}; }

tensoracle::sample sample(float last) {
  return {{{"x", rows(1, 1)}}, {{"y", tensor({1, 4}, std::vector<float>{11, 22, 33, last})}}, 1e-5, 0.25};
}

void build_plain() { note(build_engine(affine_options(), affine)); }

void build_without_a_version() {
  builder_options options = affine_options();
  options.graph_version = "";
  int calls = 0;
  note(build_engine(options, [&](auto& network, auto& weights, auto& constants) {
    ++calls;
    affine(network, weights, constants);
    if (const char* name = std::getenv("ROWS")) network.getInput(0)->setDimensionName(0, name);
  }));
  report["calls"] = calls;
}

void build_with_every_option() {
  builder_options options = affine_options();
  options.params = {{"int", -3},    {"whole", 2.0},    {"small", 1e-7},      {"large", 1e22},
                    {"flag", true}, {"none", nullptr}, {"text", "a\"\\\n é"}};
  options.graph_files = {path};
  options.samples = {sample(44)};
  options.io["y"] = {TENSORACLE_FLOAT32, tensoracle::dims{-1, 4}};
  options.workspace_limit = int64_t{1} << 32;
  options.optimization_level = 1;
  options.tf32 = true;
  options.compute_capabilities = {89, 86};
  options.lock_timeout = std::chrono::seconds(30);
  note(build_engine(options, affine));
}

void build_products() {
  builder_options options;
  options.name = "products";
  note(build_engine(options, [](INetworkDefinition& network, const weights_view&) {
    ITensor* operands[] = {network.addInput("a", DataType::kFLOAT, Dims2{96, 40}),
                           network.addInput("b", DataType::kFLOAT, Dims2{96, 24})};
    finish(network, network.addMatrixMultiply(*operands[0], MatrixOperation::kTRANSPOSE, *operands[1],
                                              MatrixOperation::kNONE));
    finish(network, network.addEinsum(operands, 2, "km,kn->mn"), "z");
  }));
}

void build_many_layers() {
  builder_options options;
  options.name = "layers";
  options.graph_version = "1";
  options.inputs["/in~put"] = range({1, 2, 8, 8}, {2, 2, 8, 8}, {3, 2, 8, 8});
  note(build_engine(options, [](INetworkDefinition& network, const weights_view&, constant_pool& constants) {
    ITensor* x = network.addInput("/in~put", DataType::kFLOAT, Dims4{-1, 2, 8, 8});
    const auto next = [&](auto* layer) {
      x = layer->getOutput(0);
      return layer;
    };
    const auto filled = [](const tensoracle::dims& shape, size_t count) {
      return tensor(shape, std::vector<float>(count, path == "other" ? 0.25f : 0.5f));
    };
    next(network.addConvolutionNd(*x, 2, DimsHW{3, 3}, constants.as_weights(filled({36}, 36)), {}))
        ->setPaddingNd(DimsHW{1, 1});
    next(network.addActivation(*x, ActivationType::kLEAKY_RELU))->setAlpha(0.1f);
    next(network.addPoolingNd(*x, PoolingType::kAVERAGE, DimsHW{2, 2}))->setStrideNd(DimsHW{2, 2});
    next(network.addPaddingNd(*x, DimsHW{0, 0}, DimsHW{0, 0}));
    next(network.addShuffle(*x))->setReshapeDimensions(Dims2{0, 32});
    ITensor& ones = constants.add(filled({1, 32}, 32));
    next(network.addNormalizationV2(*x, ones, ones, 2));
    next(network.addMatrixMultiply(*x, MatrixOperation::kNONE, constants.add(filled({8, 32}, 256)),
                                   MatrixOperation::kTRANSPOSE));
    next(network.addUnary(*x, UnaryOperation::kERF));
    ITensor* const twice[] = {x, x};
    next(network.addConcatenation(twice, 2))->setAxis(1);
    next(network.addSoftMax(*x))->setAxes(2);
    next(network.addGather(*x, constants.add(tensor({3}, std::vector<int32_t>{0, 2, 4})), 1));
    next(network.addTopK(*x, TopKOperation::kMAX, 2, 2, DataType::kINT32));
    next(network.addReduce(*x, ReduceOperation::kAVG, 1, true));
    next(network.addSlice(*x, Dims2{0, 0}, Dims2{1, 1}, Dims2{1, 1}));
    finish(network, network.addCast(*x, DataType::kHALF));
  }));
}

void throw_from_the_graph() {
  struct own_exception {
    int value;
  };
  try {
    build_engine(affine_options(), [](INetworkDefinition& network, const weights_view&) {
      network.addInput("x", DataType::kFLOAT, Dims2{-1, 4});
      throw own_exception{42};
    });
  } catch (const own_exception& caught) {
    report["caught"] = caught.value;
  }
  std::vector<std::string> left;
  for (const auto& file :
       std::filesystem::recursive_directory_iterator(std::getenv("TENSORACLE_CACHE_DIR"))) {
    if (file.is_regular_file() && file.path().parent_path().filename() != "digests")
      left.push_back(file.path());
  }
  report["left"] = left;
  builder_options options = affine_options();
  options.lock_timeout = std::chrono::seconds(0);
  note(build_engine(options, affine));
}

void make_mistakes() {
  const auto declare = [](const char* label, const std::function<void(builder_options&)>& change) {
    builder_options options = affine_options();
    attempt(label, [&] { change(options), build_engine(options, affine); });
  };
  declare("no name", [](auto& options) { options.name = ""; });
  declare("no file", [](auto& options) { options.weights = {"absent.safetensors"}; });
  declare("no range", [](auto& options) { options.inputs = {}, options.more_profiles = {}; });
  declare("no build", [](auto& options) { options.no_build = true; });
  declare("bad io", [](auto& options) { options.io["y"] = {TENSORACLE_FLOAT16}; });
  declare("bad param", [](auto& options) { options.params["p"] = HUGE_VAL; });
  declare("bad target", [](auto& options) { options.compute_capabilities = {61}; });
  declare("plugin", [](auto& options) { options.plugins = {std::getenv("PLUGIN")}; });
  declare("short tensor", [](auto&) { tensor({2, 4}, std::vector<float>(7)); });
  const auto define = [](const char* label, const tensoracle::detail::graph_function& graph) {
    attempt(label, [&] { build_engine(affine_options(), graph); });
  };
  define("no tensor", [](auto&, auto&, auto& constants) { constants.add("scales"); });
  define("bad reshape", [](auto&, auto&, auto& constants) { constants.add("scale", {3}); });
  define("bad type", [](auto&, auto&, auto& constants) { constants.add(tensor({1}, std::vector{1.0})); });
  define("no output",
         [](auto& network, auto&, auto&) { network.addInput("x", DataType::kFLOAT, Dims2{-1, 4}); });
  define("refused", [](auto& network, auto&, auto&) {
    for (int count = 0; count < 2; ++count) network.addInput("x", DataType::kFLOAT, Dims2{-1, 4});
  });
  define("bad shapes", [](auto& network, auto&, auto& constants) {
    ITensor& x = *network.addInput("x", DataType::kFLOAT, Dims2{-1, 4});
    finish(network, network.addElementWise(x, constants.add(tensor(TENSORACLE_FLOAT32, {1, 3})),
                                           ElementWiseOperation::kSUM));
  });
  attempt("not an engine", [] { tensoracle::load_engine(path); });
  attempt("nothing to load", [] { tensoracle::load_engine(tensoracle::load_options()); });
}

void open_without_a_gpu() {
  attempt("open", [] { open_engine(affine_options(), affine); });
}

// The scenarios from here on need a GPU.

std::vector<float> last_row(const tensor& y) {
  const std::vector<float> values = y.values<float>();
  return {values.end() - 4, values.end()};
}

struct device_rows {
  explicit device_rows(const tensor& initial) : host(initial) {
    memory.reset(tensoracle::detail::result_of<tensoracle_device_constant*>(tensoracle_device_constant_create,
                                                                            host.data(), host.size()));
  }
  const void* address() const { return tensoracle_device_constant_address(memory.get()); }
  std::vector<float> last() {
    tensoracle::detail::call(tensoracle_gpu_copy, host.data(), address(), host.size(), nullptr);
    return last_row(host);
  }
  tensor host;
  tensoracle::detail::owned<tensoracle_device_constant, tensoracle_device_constant_destroy> memory;
};

void run_on_the_host() {
  // The execution outlives its engine.
  auto execution = [] {
    const auto engine = open_engine(affine_options(), affine);
    note(engine.entry());
    report["shape"] = *engine.outputs().at("y").shape;
    report["largest"] = engine.profiles().at(1).at("x").max;
    return engine.create_execution();
  }();
  std::vector<std::vector<float>> results;
  for (const int count : {1, 16, 8, 8, 8, 8, 8, 8, 8, 8})
    results.push_back(last_row(execution.run({{"x", rows(count, float(results.size()))}}).at("y")));
  report["results"] = results;
  report["replays"] = execution.statistics().integer("/replays");
  tensor y = rows(2, 0);
  report["returned"] = execution.run({{"x", rows(2, 1)}}, {{"y", y}}).size();
  report["filled"] = last_row(y);
  attempt("too large", [&] { execution.run({{"x", rows(33, 0)}}); });
  attempt("wrong type", [&] { execution.run({{"x", tensor(TENSORACLE_INT32, {1, 4})}}); });
  attempt("missing", [&] { execution.run({}); });
  attempt("small output", [&] { execution.run({{"x", rows(3, 1)}}, {{"y", y}}); });
}

void enqueue_own_buffers() {
  const tensoracle::device_scope scope(0);
  auto execution = open_engine(affine_options(), affine).create_execution();
  device_rows x(rows(16, 2)), y(rows(16, 0)), z(rows(16, 0));
  const auto enqueue = [&] { execution.enqueue({{"x", x.address()}, {"y", y.address()}}, nullptr); };
  attempt("early enqueue", enqueue);
  attempt("early shape", [&] { execution.get_tensor_shape("y"); });
  for (const int count : {2, 16}) {
    execution.set_input_shapes({{"x", {count, 4}}});
    enqueue();
    report["shape " + std::to_string(count)] = execution.get_tensor_shape("y");
    report["last " + std::to_string(count)] = y.last();
  }
  report["dtype"] = tensoracle_dtype_name(execution.get_tensor_dtype("y"));
  attempt("no address", [&] { execution.enqueue({{"x", x.address()}}, nullptr); });
  attempt("between profiles", [&] { execution.set_input_shapes({{"x", {12, 4}}}); });
  attempt("late enqueue", enqueue);
  execution.run({{"x", tensoracle::on_device(x.address(), {16, 4}, TENSORACLE_FLOAT32)}},
                {{"y", tensoracle::on_device(z.address(), {16, 4}, TENSORACLE_FLOAT32)}});
  report["run"] = z.last();
}

void load_three_ways() {
  const tensoracle::entry entry = build_engine(affine_options(), affine);
  tensoracle::load_options by_name, by_key, wrong;
  by_name.name = "affine";
  by_key.key = entry.key.substr(0, 10);
  std::vector<std::vector<float>> results;
  for (const auto& engine : {tensoracle::load_engine(entry.path), load_engine(by_name), load_engine(by_key)})
    results.push_back(last_row(engine.create_execution().run({{"x", rows(1, 1)}}).at("y")));
  report["results"] = results;
  wrong.io["y"] = {TENSORACLE_FLOAT16};
  attempt("wrong io", [&] { load_engine(entry.path, wrong); });
}

// `path` is a program that Python has built, with the inputs and outputs of test_a_program_runs_from_cpp.
void run_a_program() {
  auto execution = tensoracle::load_engine(path).create_execution();
  std::vector<json> results;
  for (int call = 0; call < 8; ++call) {
    // fp16's bits for 1, 2, 4 and 8, in turn. With a gamma of ones, the norm is positive for those above the
    // mean.
    std::vector<uint16_t> x = {0x3c00, 0x4000, 0x4400, 0x4800};
    std::rotate(x.begin(), x.begin() + call % 4, x.end());
    const auto outputs = execution.run({{"x", tensor(TENSORACLE_FLOAT16, {1, 4}, x.data())}});
    results.push_back(json::object{{"outputs", static_cast<int64_t>(outputs.size())},
                                   {"y", outputs.at("y").values<float>()},
                                   {"shape", outputs.at("where").shape()},
                                   {"where", outputs.at("where").values<int64_t>()}});
  }
  report["results"] = results;
  report["replays"] = execution.statistics().integer("/replays");
}

void run_the_latest_and_its_bare_plan() {
  builder_options options = affine_options();
  build_engine(options, affine);
  options.graph_version = "2";
  note(build_engine(options, affine));
  tensoracle::load_options latest;
  latest.name = "affine";
  latest.latest = true;
  const tensoracle::entry found = load_engine(latest).entry();
  report["latest"] = found.key;
  found.save_plan(path + ".plan");
  const auto engine = tensoracle::load_plan(path + ".plan");
  report["y"] = last_row(engine.create_execution().run({{"x", rows(16, 1)}}).at("y"));
  attempt("as an engine", [] { tensoracle::load_engine(path + ".plan"); });
}

void check_samples() {
  builder_options options = affine_options();
  for (const float last : {44.f, 400.f}) {
    options.samples = {sample(last)};
    attempt(last == 44 ? "right" : "wrong", [&] { open_engine(options, affine); });
  }
}

void pad_and_keep_state() {
  builder_options options = affine_options();
  options.more_profiles = {{{"x", range::fixed({8, 4})}}};
  const tensoracle::engine engine = open_engine(options, affine);
  tensoracle::execution_options padded, kept;
  padded.pad = {{"x", -INFINITY}};
  tensoracle::execution execution = engine.create_execution(padded);
  execution.warm_up();
  const tensor y = execution.run({{"x", rows(3, 2)}}).at("y");
  report["padded"] = last_row(y);
  report["elements"] = y.values<float>().size();
  report["replays"] = execution.statistics().integer("/replays", -1);

  kept.state = {{"x", "y"}};
  execution = engine.create_execution(kept);
  report["returned"] = execution.run({{"x", rows(1, 5)}}).size();
  execution.reset();
  execution.run({});
  tensor second = rows(1, 0);
  execution.run({}, {{"y", second}});
  report["second step"] = last_row(second);
}

void run_on_threads() {
  const auto engine = open_engine(affine_options(), affine);
  std::vector<int> right(4);
  std::vector<std::future<void>> threads;
  for (size_t number = 0; number < right.size(); ++number) {
    threads.push_back(std::async(std::launch::async, [&, number] {
      auto execution = engine.create_execution();
      for (int call = 0; call < 200; ++call) {
        const auto value = float(call + 1000 * int(number));
        right[number] +=
            last_row(execution.run({{"x", rows(1 + call % 3, value)}}).at("y"))[3] == 4 * value + 40;
      }
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  report["right"] = right;
}

void refuse_a_shape_tensor() {
  const auto engine = open_engine(affine_options(), [](auto& network, auto& weights, auto& constants) {
    affine(network, weights, constants);
    nvinfer1::ITensor& size = *network.addShape(*network.getInput(0))->getOutput(0);
    size.setName("size");
    network.markOutputForShapes(size);
  });
  attempt("execution", [&] { engine.create_execution(); });
}

// y = x in the shape that `sizes` gives, and present = past with `new` written at `at`.
void reshape_and_update(INetworkDefinition& network, const weights_view&, constant_pool&) {
  IShuffleLayer* reshaped = network.addShuffle(*network.addInput("x", DataType::kFLOAT, Dims2{2, 4}));
  reshaped->setInput(1, *network.addInput("sizes", DataType::kINT64, Dims{1, {2}}));
  finish(network, reshaped);
  ITensor& past = *network.addInput("past", DataType::kFLOAT, Dims4{1, 1, 8, 1});
  ITensor& update = *network.addInput("new", DataType::kFLOAT, Dims4{1, 1, 1, 1});
  ITensor& at = *network.addInput("at", DataType::kINT32, Dims{1, {1}});
  finish(network, network.addKVCacheUpdate(past, update, at, KVCacheMode::kLINEAR), "present");
}

void run_shape_tensors_and_aliases() {
  builder_options options;
  options.name = "kinds";
  options.inputs["sizes"] = range({1, -1}, {2, -1}, {8, -1});
  const auto engine = open_engine(options, reshape_and_update);
  report["aliases"] = engine.aliases();
  report["largest"] = engine.profiles().at(0).at("sizes").max;
  tensoracle::execution_options sharing;
  sharing.activations.emplace(engine.activation_bytes());
  auto execution = engine.create_execution(sharing), sibling = engine.create_execution(sharing);
  tensor cache(TENSORACLE_FLOAT32, {1, 1, 8, 1});
  std::vector<tensoracle::dims> shapes;
  for (int32_t at = 0; at < 8; ++at) {
    const tensor sizes({2}, std::vector<int64_t>{at < 6 ? 4 : 1, -1}), position({1}, std::vector{at});
    const tensor update({1, 1, 1, 1}, std::vector{float(10 + at)});
    const auto found =
        (at < 6 ? execution : sibling)
            .run({{"x", rows(2, 1)}, {"sizes", sizes}, {"past", cache}, {"new", update}, {"at", position}},
                 {{"present", cache}});
    shapes.push_back(found.at("y").shape());
  }
  report["shapes"] = shapes;
  report["cache"] = cache.values<float>();
  report["replays"] = execution.statistics().integer("/replays");
  execution.set_input_shapes({{"sizes", {8, -1}}});
  report["raw"] = execution.get_tensor_shape("y");
}

void use_after_a_fork() {
  std::optional execution = open_engine(affine_options(), affine).create_execution();
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    int status = 0;
    try {
      execution->run({{"x", rows(1, 1)}});
    } catch (const tensoracle::error& failure) {
      status = failure.status();
    }
    execution.reset();
    _exit(status);
  }
  int status = 0;
  waitpid(child, &status, 0);
  report["child"] = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  report["parent"] = last_row(execution->run({{"x", rows(1, 1)}}).at("y"));
}

}  // namespace

#define SCENARIO(name) {#name, name}

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> scenarios{SCENARIO(build_without_a_version),
                                                    SCENARIO(build_plain),
                                                    SCENARIO(build_with_every_option),
                                                    SCENARIO(build_products),
                                                    SCENARIO(build_many_layers),
                                                    SCENARIO(throw_from_the_graph),
                                                    SCENARIO(make_mistakes),
                                                    SCENARIO(open_without_a_gpu),
                                                    SCENARIO(run_on_the_host),
                                                    SCENARIO(enqueue_own_buffers),
                                                    SCENARIO(load_three_ways),
                                                    SCENARIO(check_samples),
                                                    SCENARIO(run_on_threads),
                                                    SCENARIO(refuse_a_shape_tensor),
                                                    SCENARIO(run_shape_tensors_and_aliases),
                                                    SCENARIO(pad_and_keep_state),
                                                    SCENARIO(use_after_a_fork),
                                                    SCENARIO(run_a_program),
                                                    SCENARIO(run_the_latest_and_its_bare_plan)};
  path = arguments[2];
  attempt("outcome", scenarios.at(arguments[1]));
  std::puts(json(report).c_str());
}
