/* The library's log. */
#ifndef TENSORACLE_C_LOG_H
#define TENSORACLE_C_LOG_H

#include "tensoracle/c/base.h"

/* The values are those of Python's logging module. */
typedef int32_t tensoracle_log_level;
enum {
  TENSORACLE_LOG_DEBUG = 10,
  TENSORACLE_LOG_INFO = 20,
  TENSORACLE_LOG_WARNING = 30,
  TENSORACLE_LOG_ERROR = 40
};

/* May be called from any thread, and must not throw. */
typedef void (*tensoracle_log_sink)(tensoracle_log_level level, const char* message);

/* Replaces the sink for the whole process. NULL restores the default, which prints warnings and errors on
 * stderr, and more if TENSORACLE_LOG is "info" or "debug". */
TENSORACLE_API void tensoracle_set_log_sink(tensoracle_log_sink sink);
TENSORACLE_API void tensoracle_log(tensoracle_log_level level, const char* message);

#endif
