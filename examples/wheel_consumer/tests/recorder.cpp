// The SDK's record of a network that Python has made, for a test to compare with Python's own.
#include <tensoracle/builder.hpp>

using namespace tensoracle::detail;

extern "C" const char* record(nvinfer1::INetworkDefinition* network) {
  static json found;
  network->setErrorRecorder(&listener::instance());
  found = record_network(*network);
  network->setErrorRecorder(nullptr);
  return found.c_str();
}
