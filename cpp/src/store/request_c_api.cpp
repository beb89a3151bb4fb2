#include "abi/structs.hpp"
#include "store/request.hpp"

using namespace tensoracle::core;

namespace {

std::string_view bytes_of(const void* data, size_t size) {
  return {static_cast<const char*>(required(data, "data")), size};
}

}  // namespace

tensoracle_status tensoracle_request_create(const char* declaration, tensoracle_request** request,
                                            tensoracle_error** error) {
  return guard(error, [&] {
    required(request, "request");
    *request = new tensoracle_request(parse_declaration(declaration));
  });
}

void tensoracle_request_destroy(tensoracle_request* request) { delete request; }

tensoracle_status tensoracle_request_add_sample(tensoracle_request* request,
                                                const tensoracle_binding* tensors, size_t count, double atol,
                                                double rtol, tensoracle_error** error) {
  return guard(error, [&] {
    required(request, "request")->samples().add(Sample::with_tolerances(tensors, count, atol, rtol));
  });
}

tensoracle_status tensoracle_request_resolve(tensoracle_request* request,
                                             const tensoracle_request_callbacks* callbacks,
                                             tensoracle_entry** entry, tensoracle_error** error) {
  return guard(error, [&] {
    required(entry, "entry");
    *entry = required(request, "request")->resolve(read_struct(callbacks, "callbacks")).release();
  });
}

tensoracle_status tensoracle_request_describe(const tensoracle_request* request,
                                              tensoracle_document** description, tensoracle_error** error) {
  return guard(error, [&] {
    required(description, "description");
    *description = make_document(required(request, "request")->describe());
  });
}

tensoracle_status tensoracle_request_set_network(tensoracle_request* request, const char* network,
                                                 tensoracle_error** error) {
  return guard(error, [&] {
    read_json(TENSORACLE_INVALID_ARGUMENT, "the network",
              [&] { required(request, "request")->set_network(parse_options(network, "the network")); });
  });
}

tensoracle_status tensoracle_request_add_reference(tensoracle_request* request,
                                                   const tensoracle_binding* tensors, size_t count,
                                                   const char* rule, tensoracle_error** error) {
  return guard(error, [&] {
    read_json(TENSORACLE_INVALID_ARGUMENT, "the rule", [&] {
      required(request, "request")->add_reference(tensors, count, parse_options(rule, "the rule"));
    });
  });
}

tensoracle_status tensoracle_request_add_notes(tensoracle_request* request, const char* notes,
                                               tensoracle_error** error) {
  return guard(error, [&] {
    read_json(TENSORACLE_INVALID_ARGUMENT, "the notes",
              [&] { required(request, "request")->add_notes(parse_options(notes, "the notes")); });
  });
}

tensoracle_status tensoracle_request_set_plan(tensoracle_request* request, const void* plan, size_t size,
                                              tensoracle_error** error) {
  return guard(error, [&] {
    read_json(TENSORACLE_INVALID_ARGUMENT, "the network",
              [&] { required(request, "request")->set_plan(bytes_of(plan, size)); });
  });
}

tensoracle_status tensoracle_request_set_program(tensoracle_request* request, const char* program,
                                                 const char* const* names, const void* const* contents,
                                                 const size_t* sizes, size_t count,
                                                 tensoracle_error** error) {
  return guard(error, [&] {
    std::vector<Section> sections = {{"program", required(program, "program")}};
    for (size_t index = 0; index < count; ++index) {
      const size_t size = required(sizes, "sizes")[index];
      sections.push_back({required(required(names, "names")[index], "a name"),
                          size ? bytes_of(required(contents, "contents")[index], size) : ""});
    }
    read_json(TENSORACLE_INVALID_ARGUMENT, "the network",
              [&] { required(request, "request")->set_program(std::move(sections)); });
  });
}

tensoracle_status tensoracle_request_find_donors(const tensoracle_request* request,
                                                 tensoracle_document** found, tensoracle_error** error) {
  return guard(error, [&] {
    required(found, "found");
    read_json(TENSORACLE_INVALID_ARGUMENT, "the network",
              [&] { *found = make_document(required(request, "request")->find_donors()); });
  });
}

tensoracle_status tensoracle_request_set_refitted_plan(tensoracle_request* request,
                                                       const tensoracle_entry* donor, const void* plan,
                                                       size_t size, tensoracle_error** error) {
  return guard(error, [&] {
    read_json(TENSORACLE_INVALID_ARGUMENT, "the network", [&] {
      required(request, "request")->set_plan(bytes_of(plan, size), required(donor, "donor"));
    });
  });
}
