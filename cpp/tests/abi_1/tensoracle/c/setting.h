/* How the library reads its settings in the environment. */
#ifndef TENSORACLE_C_SETTING_H
#define TENSORACLE_C_SETTING_H

#include "tensoracle/c/base.h"

/* Reads `text`, the value of a flag such as TENSORACLE_NO_BUILD, in any case: `value` becomes 1 for 1, true,
 * yes and on, and 0 for 0, false, no, off and "". Anything else fails with TENSORACLE_INVALID_ARGUMENT and a
 * message that calls the flag `name`. The strings stay the caller's. */
TENSORACLE_API tensoracle_status tensoracle_read_flag(const char* name, const char* text, int32_t* value,
                                                      tensoracle_error** error);

#endif
