/* Digests and checksums. */
#ifndef TENSORACLE_C_DIGEST_H
#define TENSORACLE_C_DIGEST_H

#include "tensoracle/c/base.h"

/* 64 hexadecimal digits and a NUL. */
#define TENSORACLE_DIGEST_SIZE 65

TENSORACLE_API void tensoracle_sha256(const void* data, size_t size, char digest[TENSORACLE_DIGEST_SIZE]);

/* Continues `crc`, which is 0 at the start. */
TENSORACLE_API uint32_t tensoracle_crc32c(uint32_t crc, const void* data, size_t size);

/* The content digest that an engine's identity holds for a file: SHA-256 over a tree of chunks
 * (docs/formats.md). `threads` of 0 means all cores. */
TENSORACLE_API tensoracle_status tensoracle_digest_file(const char* path, uint32_t threads,
                                                        char digest[TENSORACLE_DIGEST_SIZE],
                                                        tensoracle_error** error);

/* The same digest, of bytes in memory. */
TENSORACLE_API tensoracle_status tensoracle_digest_bytes(const void* data, size_t size,
                                                         char digest[TENSORACLE_DIGEST_SIZE],
                                                         tensoracle_error** error);

#endif
