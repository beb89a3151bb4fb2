// A plugin library with one creator, NAME, that makes nothing. With a NAME of "" it has none.
#include <NvInferRuntime.h>

using namespace nvinfer1;

namespace {

struct Creator final : IPluginCreatorV3One {
  IPluginV3* createPlugin(const char*, const PluginFieldCollection*, TensorRTPhase) noexcept override {
    return nullptr;
  }
  const PluginFieldCollection* getFieldNames() noexcept override { return &fields; }
  const char* getPluginName() const noexcept override { return NAME; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return "tests"; }
  PluginFieldCollection fields;
} creator;

IPluginCreatorInterface* const creators[] = {&creator};

}  // namespace

extern "C" void setLoggerFinder(ILoggerFinder*) {}
extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) {
  count = NAME[0] ? 1 : 0;
  return creators;
}
