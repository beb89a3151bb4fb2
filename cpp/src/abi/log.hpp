#pragma once

#include "abi/error.hpp"
#include "tensoracle/c/log.h"

namespace tensoracle::core {

template <class... Parts>
void log_info(const Parts&... parts) {
  tensoracle_log(TENSORACLE_LOG_INFO, text(parts...).c_str());
}

template <class... Parts>
void log_warning(const Parts&... parts) {
  tensoracle_log(TENSORACLE_LOG_WARNING, text(parts...).c_str());
}

}  // namespace tensoracle::core
