/* Operating a cache: listing, inspecting, pruning, and adding files that were made elsewhere.
 *
 * Nothing here needs a GPU or TensorRT, or changes an entry's time of use. `options` is a JSON object, or
 * NULL for an empty one; "cache_dir" and "cache_layers" default to the environment's. A "file" is a path
 * within the cache folder, such as "engines/<name>.<key>.engine". Times are seconds since 1970. */
#ifndef TENSORACLE_C_CACHE_H
#define TENSORACLE_C_CACHE_H

#include "tensoracle/c/base.h"

/* The entries of the layers and of the cache, from their headers alone. `options` may narrow them to one
 * "name" and to the start of a "key".
 *
 * {"path", "layers", "entries": [{"name", "key", "path", "read_only", "size" (side files included),
 * "last_use", "backend", "target", "side_files": [path...], "problem" ("" if the header is sound)}...]} */
TENSORACLE_API tensoracle_status tensoracle_cache_list(const char* options, tensoracle_document** listing,
                                                       tensoracle_error** error);

/* The header of an engine file or a side file: {"header", "checksum", "size"}, and for an engine the "file"
 * that it would be in a cache. With nonzero `verify` the whole file is read and checked, and, if it has the
 * name of a file in a cache, checked against that name. Fails with TENSORACLE_CORRUPT_ENGINE. */
TENSORACLE_API tensoracle_status tensoracle_cache_inspect(const char* path, int32_t verify,
                                                          tensoracle_document** facts,
                                                          tensoracle_error** error);

/* The fields in which two identities (JSON) differ: [{"field", "before", "after"}...]. */
TENSORACLE_API tensoracle_status tensoracle_cache_diff(const char* before, const char* after,
                                                       tensoracle_document** fields,
                                                       tensoracle_error** error);

/* What a prune would remove. Changes nothing. `options` has exactly one of "unused_for" (seconds), "max_size"
 * (bytes), "keep" (of each name, backend version, target and platform, this many of the last to be built) and
 * "keys" (whole keys; this leaves the rest of the cache alone).
 *
 * {"path", "layers", "size", "size_after", "remove": [item...], "excluded": [item...]}, where an item is
 * {"kind", "file", "size", "last_use", "reason"}, and an entry's also has "name", "key" and "side_files". */
TENSORACLE_API tensoracle_status tensoracle_cache_plan_prune(const char* options, tensoracle_document** plan,
                                                             tensoracle_error** error);

/* Carries out a plan, given as its JSON. Each item is checked again first, so a plan may be old.
 * A file that cannot be removed is reported, and does not fail the call.
 *
 * {"removed", "excluded", "missing", "failed"}: each a list of the plan's items. */
TENSORACLE_API tensoracle_status tensoracle_cache_prune(const char* plan, tensoracle_document** report,
                                                        tensoracle_error** error);

/* An engine, side file or plugin library on its way into a cache. Readers see all of it or none. */
typedef struct tensoracle_staged_file tensoracle_staged_file;

/* `cache_dir` may be NULL. Any other kind of `file` is refused with TENSORACLE_INVALID_ARGUMENT. */
TENSORACLE_API tensoracle_status tensoracle_staged_file_create(const char* cache_dir, const char* file,
                                                               tensoracle_staged_file** staged,
                                                               tensoracle_error** error);
/* Discards the file unless it was committed. */
TENSORACLE_API void tensoracle_staged_file_destroy(tensoracle_staged_file* staged);
TENSORACLE_API tensoracle_status tensoracle_staged_file_write(tensoracle_staged_file* staged,
                                                              const void* data, size_t size,
                                                              tensoracle_error** error);
/* Checks every byte written, and that the content is what the name says. `facts` is as from
 * tensoracle_cache_inspect; for a plugin library it has only "size". Fails with TENSORACLE_CORRUPT_ENGINE. */
TENSORACLE_API tensoracle_status tensoracle_staged_file_verify(tensoracle_staged_file* staged,
                                                               tensoracle_document** facts,
                                                               tensoracle_error** error);
/* Verifies the file if that is still to do, syncs it, and renames it into place. */
TENSORACLE_API tensoracle_status tensoracle_staged_file_commit(tensoracle_staged_file* staged,
                                                               tensoracle_error** error);

#endif
