#include "abi/structs.hpp"
#include "execution/execution.hpp"
#include "execution/graphs/capture_lock.hpp"
#include "execution/padding_proof.hpp"
#include "execution/rows_proof.hpp"
#include "program/program_backend.hpp"
#include "signature/patterns.hpp"
#include "store/sample_check.hpp"

using namespace tensoracle::core;

struct tensoracle_engine {
  std::shared_ptr<LoadedEngine> loaded;
};

struct tensoracle_activations : Activations {
  using Activations::Activations;
};

struct tensoracle_execution {
  ~tensoracle_execution() {
    if (execution) execution->close();
  }
  std::shared_ptr<Execution> execution;
};

namespace {

// Long enough for a burst of new shapes to cost one write, and for background compilation to finish.
constexpr double kSaveDelaySeconds = 2;

tensoracle_backend read_backend(const tensoracle_backend* given) {
  const tensoracle_backend table = read_struct(given, "backend");
  if (!table.load || !table.create_context || !table.attach || !table.destroy_context || !table.set_shapes ||
      !table.enqueue) {
    fail(TENSORACLE_INVALID_ARGUMENT, "a callback of the backend is NULL");
  }
  if (!table.import_kernels != !table.export_kernels || !table.import_kernels != !table.merge_kernels)
    fail(TENSORACLE_INVALID_ARGUMENT, "a backend has all three callbacks for kernels, or none");
  return table;
}

Activations activations_for(const LoadedEngine& engine, const tensoracle_activations* shared) {
  if (!shared) return {engine.device, engine.activation_bytes};
  if (shared->device != engine.device) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the activation memory is on GPU ", shared->device,
         "; this engine is on GPU ", engine.device);
  }
  if (shared->size < engine.activation_bytes) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the activation memory has ", shared->size,
         " bytes; this engine needs ", engine.activation_bytes,
         ". Make it for all the engines that will share it.");
  }
  return *shared;
}

template <class Use>
void with_option(const char* json, const char* name, Use&& use) {
  if (!json) return;
  read_json(TENSORACLE_INVALID_ARGUMENT, name,
            [&] { use(parse_json(json, TENSORACLE_INVALID_ARGUMENT, name)); });
}

std::unique_ptr<tensoracle_execution> make_execution(const std::shared_ptr<LoadedEngine>& engine,
                                                     const tensoracle_execution_options& options) {
  if (options.move_graphs < TENSORACLE_MOVE_AUTO || options.move_graphs > TENSORACLE_MOVE_NEVER)
    fail(TENSORACLE_INVALID_ARGUMENT, "move_graphs is ", options.move_graphs,
         "; use a TENSORACLE_MOVE value");
  // A plugin may keep an address where no capture shows it, such as in memory that it filled earlier.
  const bool move_graphs = options.move_graphs == TENSORACLE_MOVE_AUTO
                               ? !engine->has_plugins
                               : options.move_graphs == TENSORACLE_MOVE_ALWAYS;
  CaptureLock::refuse_if_held();
  const CallScope call;
  const cuda::ContextScope device(engine->cuda_context);
  const auto signature = engine->make_signature();
  with_option(options.state, "state", [&](const Json& pairs) { declare_state(*signature, pairs); });
  const ContextPolicy policy =
      plan_contexts(options.specialization, engine->backend->compiles_kernels(), signature->ranged());
  ContextPool contexts(engine, signature, activations_for(*engine, options.activations), policy);
  const auto joining = engine->callers.join(contexts.activations.queue);
  contexts.make_first();
  if (!options.activations) contexts.attach_first();
  auto handle = std::make_unique<tensoracle_execution>();
  handle->execution = std::make_shared<Execution>(std::move(contexts), !options.no_cuda_graphs, move_graphs);
  with_option(options.pad, "pad",
              [&](const Json& values) { Execution::Turn(*handle->execution)->runner.pad_with(values); });
  return handle;
}

// Calls `prove(loaded, signature, question)`, with no refit meanwhile.
template <class Prove>
void prove_of_engine(tensoracle_engine* engine, const char* question, const char* name, Prove&& prove) {
  CaptureLock::refuse_if_held();
  const CallScope call;
  const std::shared_ptr<LoadedEngine> loaded = required(engine, "engine")->loaded;
  const cuda::ContextScope device(loaded->cuda_context);
  const auto no_refit = loaded->callers.join(nullptr);
  with_option(required(question, name), name,
              [&](const Json& parsed) { prove(loaded, loaded->make_signature(), parsed); });
}

Execution& execution_of(const tensoracle_execution* handle) {
  return *required(handle, "execution")->execution;
}

}  // namespace

tensoracle_status tensoracle_engine_create(tensoracle_entry* entry, int32_t device, const char* io,
                                           const tensoracle_backend* backend, tensoracle_engine** engine,
                                           tensoracle_error** error) {
  return guard(error, [&] {
    const CallScope call;
    const tensoracle_backend table = read_backend(backend);
    auto calls = std::make_unique<BackendCalls>(
        entry && entry->is_program() ? program_backend(*entry, device, table) : table);
    required(entry, "entry");
    required(engine, "engine");
    const int ordinal = cuda::resolve_device(device);
    const CUcontext context = cuda::primary_context(ordinal);
    const cuda::ContextScope scope(context);
    const auto loaded = make_on_device<LoadedEngine>(context, std::move(calls), ordinal);
    loaded->load(*entry, io);
    *engine = new tensoracle_engine{loaded};
  });
}

void tensoracle_engine_destroy(tensoracle_engine* engine) { delete engine; }

tensoracle_status tensoracle_engine_describe(const tensoracle_engine* engine,
                                             tensoracle_document** description, tensoracle_error** error) {
  return guard(error, [&] {
    required(description, "description");
    *description = make_document(required(engine, "engine")->loaded->description);
  });
}

tensoracle_status tensoracle_engine_check_samples(tensoracle_engine* engine, tensoracle_error** error) {
  return guard(error, [&] {
    const std::shared_ptr<LoadedEngine> loaded = required(engine, "engine")->loaded;
    if (!loaded->entry->file.header().contains("samples")) return;
    const Verdicts verdicts = Verdicts::read(*loaded->entry, loaded->device);
    if (!verdicts.example_failure.empty() && !loaded->shape_checks.has_live_source())
      refuse_engine(*loaded->entry, loaded->device, verdicts.example_failure, "example");
    if (verdicts.samples_passed) return;
    tensoracle_execution_options options{};
    // The kernels that a recurring shape will get, compiled once.
    options.specialization = TENSORACLE_SPECIALIZE_EAGER;
    check_samples(*loaded->entry, *make_execution(loaded, options)->execution);
  });
}

tensoracle_status tensoracle_engine_record_example(tensoracle_engine* engine, const char* failure,
                                                   tensoracle_error** error) {
  return guard(error, [&] {
    const LoadedEngine& loaded = *required(engine, "engine")->loaded;
    const std::string words = failure ? failure : "";
    if (Verdicts::read(*loaded.entry, loaded.device).example_failure == words) return;
    Verdicts::update(*loaded.entry, loaded.device, [&](Verdicts& all) { all.example_failure = words; });
  });
}

tensoracle_status tensoracle_engine_remember(tensoracle_engine* engine, const char* claim,
                                             const char* failure, tensoracle_error** error) {
  return guard(error, [&] {
    const LoadedEngine& loaded = *required(engine, "engine")->loaded;
    const std::string tag = claim_of("own", required(claim, "claim")), words = required(failure, "failure");
    Verdicts::update(*loaded.entry, loaded.device, [&](Verdicts& all) { all.proofs[tag] = words; });
  });
}

tensoracle_status tensoracle_engine_recall(const tensoracle_engine* engine, const char* claim,
                                           tensoracle_document** verdict, tensoracle_error** error) {
  return guard(error, [&] {
    required(verdict, "verdict");
    const LoadedEngine& loaded = *required(engine, "engine")->loaded;
    const Verdicts all = Verdicts::read(*loaded.entry, loaded.device);
    const auto found = all.proofs.find(claim_of("own", required(claim, "claim")));
    *verdict = make_document({{"failure", found == all.proofs.end() ? Json() : Json(found->second)}});
  });
}

tensoracle_status tensoracle_engine_set_source(tensoracle_engine* engine, const tensoracle_source* source,
                                               tensoracle_error** error) {
  return guard(error, [&] {
    LoadedEngine& loaded = *required(engine, "engine")->loaded;
    tensoracle_source table = read_struct(source, "source");
    if (!table.entry) table.entry = loaded.entry;
    loaded.shape_checks.set_source(table, loaded.device);
  });
}

tensoracle_status tensoracle_answer_set(tensoracle_answer* answer, const tensoracle_binding* tensors,
                                        size_t count, const char* rule, tensoracle_error** error) {
  return guard(error, [&] {
    read_json(TENSORACLE_INVALID_ARGUMENT, "the rule", [&] {
      required(answer, "answer")->sample = Sample::reference(tensors, count, parse_options(rule, "the rule"));
    });
  });
}

tensoracle_status tensoracle_engine_change(tensoracle_engine* engine, int (*change)(void*, int32_t*),
                                           void* user, tensoracle_error** error) {
  return guard(error, [&] {
    required(change, "change");
    const CallScope call;
    const std::shared_ptr<LoadedEngine> loaded = required(engine, "engine")->loaded;
    const cuda::ContextScope device(loaded->cuda_context);
    CaptureLock::refuse_if_held();
    const Callers::Pause pause(loaded->callers);
    const auto turn = loaded->backend->turn();
    // The raw level and the callers' own graphs run on streams that are not known here. A wait for the whole
    // device would break a capture.
    const CaptureLock no_capture;
    cuda::check(TENSORACLE_CUDA_FUNCTION(cuCtxSynchronize)(), "cuCtxSynchronize");
    int32_t spoiled = loaded->spoiled;
    // The stored answers are those of the earlier weights. `change` may set a source for the new ones.
    const auto earlier = loaded->shape_checks.exchange(nullptr);
    const int result = change(user, &spoiled);
    if (result != 0 && !spoiled && !loaded->shape_checks.has_basis()) loaded->shape_checks.exchange(earlier);
    loaded->spoiled = spoiled != 0;
    cuda::check(TENSORACLE_CUDA_FUNCTION(cuCtxSynchronize)(), "cuCtxSynchronize");
    BackendCalls::check(result);
  });
}

tensoracle_status tensoracle_engine_check_rows(tensoracle_engine* engine, const char* inputs,
                                               tensoracle_document** verdict, tensoracle_error** error) {
  return guard(error, [&] {
    required(verdict, "verdict");
    prove_of_engine(engine, inputs, "inputs",
                    [&](const auto& loaded, const auto& signature, const Json& names) {
                      std::vector<size_t> batched;
                      for (const std::string& name : names.get<std::vector<std::string>>())
                        batched.push_back(signature->input_index_of(name));
                      const std::string why = how_rows_mix(loaded, signature, batched);
                      *verdict = make_document({{"independent", why.empty()}, {"why", why}});
                    });
  });
}

tensoracle_status tensoracle_engine_check_padding(tensoracle_engine* engine, const char* pad,
                                                  tensoracle_error** error) {
  return guard(error, [&] {
    prove_of_engine(engine, pad, "pad", [&](const auto& loaded, const auto& signature, const Json& values) {
      std::vector<std::string> patterns;
      for (const auto& item : values.items()) patterns.push_back(item.key());
      std::vector<VaryingAxis> axes;
      for (VaryingAxis& axis : varying_axes(*signature)) {
        const auto is_unpadded = [&](const AxisOf& place) {
          const std::string name = shown_name(signature->tensors, signature->tensors[place.tensor]);
          return place.axis == 0 || !best_pattern(patterns, name);
        };
        axis.given.erase(std::remove_if(axis.given.begin(), axis.given.end(), is_unpadded), axis.given.end());
        if (!axis.given.empty()) axes.push_back(std::move(axis));
      }
      require_harmless_padding(loaded, signature, axes, read_fillings(*signature, axes, values));
    });
  });
}

tensoracle_status tensoracle_engine_save_kernels(tensoracle_engine* engine, tensoracle_error** error) {
  return guard(error, [&] {
    const CallScope call;
    LoadedEngine& loaded = *required(engine, "engine")->loaded;
    const cuda::ContextScope device(loaded.cuda_context);
    if (loaded.kernels) loaded.kernels->save();
  });
}

tensoracle_status tensoracle_activations_create(int32_t device, uint64_t size,
                                                tensoracle_activations** activations,
                                                tensoracle_error** error) {
  return guard(error, [&] {
    required(activations, "activations");
    const int ordinal = cuda::resolve_device(device);
    const cuda::ContextScope scope(cuda::primary_context(ordinal));
    *activations = new tensoracle_activations(ordinal, size);
  });
}

void tensoracle_activations_destroy(tensoracle_activations* activations) { delete activations; }

tensoracle_status tensoracle_execution_create(tensoracle_engine* engine,
                                              const tensoracle_execution_options* options,
                                              tensoracle_execution** execution, tensoracle_error** error) {
  return guard(error, [&] {
    required(execution, "execution");
    const std::shared_ptr<LoadedEngine> loaded = required(engine, "engine")->loaded;
    *execution =
        make_execution(loaded, options ? read_struct(options, "options") : tensoracle_execution_options{})
            .release();
  });
}

void tensoracle_execution_close(tensoracle_execution* execution) {
  if (execution) execution->execution->close();
}

void tensoracle_execution_destroy(tensoracle_execution* execution) { delete execution; }

tensoracle_status tensoracle_execution_check_open(const tensoracle_execution* execution,
                                                  tensoracle_error** error) {
  return guard(error, [&] { execution_of(execution).check_open(); });
}

const tensoracle_signature* tensoracle_execution_signature(const tensoracle_execution* execution) {
  return execution ? execution->execution->signature.get() : nullptr;
}

void* tensoracle_execution_stream(const tensoracle_execution* execution) {
  return execution ? execution->execution->stream() : nullptr;
}

tensoracle_status tensoracle_execution_prepare(tensoracle_execution* execution, tensoracle_binding* bindings,
                                               size_t count, void* stream, tensoracle_error** error) {
  return guard(error, [&] { execution_of(execution).prepare(bindings, count, stream); });
}

tensoracle_status tensoracle_execution_launch(tensoracle_execution* execution,
                                              const tensoracle_binding* bindings, size_t count, void* stream,
                                              tensoracle_error** error) {
  return guard(error, [&] { execution_of(execution).launch(bindings, count, stream); });
}

tensoracle_status tensoracle_execution_start(tensoracle_execution* execution, tensoracle_binding* bindings,
                                             size_t count, int32_t* started, tensoracle_error** error) {
  return guard(error, [&] {
    required(started, "started");
    *started = execution_of(execution).start(bindings, count);
  });
}

tensoracle_status tensoracle_execution_wait(tensoracle_execution* execution, double seconds,
                                            int32_t* finished, tensoracle_error** error) {
  return guard(error, [&] {
    required(finished, "finished");
    *finished = execution_of(execution).wait(seconds);
  });
}

tensoracle_status tensoracle_execution_collect(tensoracle_execution* execution,
                                               const tensoracle_binding* bindings, size_t count,
                                               tensoracle_error** error) {
  return guard(error, [&] { execution_of(execution).collect(bindings, count); });
}

tensoracle_status tensoracle_execution_warm_up(tensoracle_execution* execution, size_t* left,
                                               tensoracle_error** error) {
  return guard(error, [&] {
    required(left, "left");
    *left = execution_of(execution).warm_up();
  });
}

tensoracle_status tensoracle_execution_reset(tensoracle_execution* execution, tensoracle_error** error) {
  return guard(error, [&] { Execution::Turn(execution_of(execution))->runner.reset_state(); });
}

tensoracle_status tensoracle_execution_set_shapes(tensoracle_execution* execution,
                                                  const tensoracle_binding* inputs, size_t count,
                                                  tensoracle_error** error) {
  return guard(error, [&] {
    const Execution::Turn turn(execution_of(execution));
    turn->raw.clear_shapes();
    turn->raw.set_shapes(read_structs(inputs, count, "inputs"));
  });
}

tensoracle_status tensoracle_execution_clear_shapes(tensoracle_execution* execution,
                                                    tensoracle_error** error) {
  return guard(error, [&] { Execution::Turn(execution_of(execution))->raw.clear_shapes(); });
}

tensoracle_status tensoracle_execution_get_tensor(tensoracle_execution* execution, const char* name,
                                                  tensoracle_binding* tensor, tensoracle_error** error) {
  return guard(error, [&] {
    tensoracle_binding own = read_struct(tensor, "tensor");
    Execution::Turn(execution_of(execution))->raw.describe(required(name, "name"), own);
    write_struct(tensor, "tensor", own);
  });
}

tensoracle_status tensoracle_execution_enqueue(tensoracle_execution* execution,
                                               const tensoracle_binding* bindings, size_t count, void* stream,
                                               tensoracle_error** error) {
  return guard(error, [&] {
    const Execution::Turn turn(execution_of(execution));
    turn->raw.enqueue(read_structs(bindings, count, "bindings"), static_cast<CUstream>(stream));
  });
}

tensoracle_status tensoracle_execution_capture(tensoracle_execution* execution,
                                               const tensoracle_binding* bindings, size_t count, void** graph,
                                               tensoracle_error** error) {
  return guard(error, [&] {
    required(graph, "graph");
    const Execution::Turn turn(execution_of(execution));
    *graph = turn->raw.capture(read_structs(bindings, count, "bindings")).release();
  });
}

tensoracle_status tensoracle_execution_statistics(tensoracle_execution* execution,
                                                  tensoracle_document** statistics,
                                                  tensoracle_error** error) {
  return guard(error, [&] {
    required(statistics, "statistics");
    *statistics = make_document(Execution::Turn(execution_of(execution))->runner.statistics());
  });
}

double tensoracle_execution_save_delay(tensoracle_execution* execution) {
  return execution && execution->execution->take_save_reminder() ? kSaveDelaySeconds : 0;
}

tensoracle_status tensoracle_execution_save_kernels(tensoracle_execution* execution,
                                                    tensoracle_error** error) {
  return guard(error, [&] { execution_of(execution).save_kernels(); });
}
