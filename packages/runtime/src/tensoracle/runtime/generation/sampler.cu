// Chooses each row's next token from its logits, and writes the inputs of the next step. One block takes one
// row.
//
// An entry carries this kernel, and sampler.py fills in its Settings and Rows. So their fields are a stored
// format. The rules, and their order, are those of transformers' logits processors.

enum Flag : unsigned char { kSeen = 1, kSuppressed = 2, kSuppressedFirst = 4, kEnd = 8, kEndsTooEarly = 16 };
constexpr int kNone = -1, kNotFinite = -1;

// Lengths count the prompt and its padding.
struct Settings {
  int prompt_length, suppress_first_at, min_length, pad_token;
  int forced_first, forced_last, forced_last_at, no_repeat_ngram;
  int first_timestamp, timestamps_from, most_first_timestamp, end_of_text;
  int samples, has_noise, top_k;
  unsigned seed_low, seed_high;
  float repetition_penalty, temperature, top_p, min_p;
};

struct Row {
  int length, position, finished, last_timestamp;
};

struct Best {
  float score;
  int token;
};

__device__ Best better(Best a, Best b) {
  return b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a;
}

template <class Join>
__device__ Best join_block(Best own, Join join) {
  __shared__ Best parts[32];
  for (int step = warpSize / 2; step > 0; step /= 2)
    own = join(own, Best{__shfl_xor_sync(~0u, own.score, step), __shfl_xor_sync(~0u, own.token, step)});
  __syncthreads();
  if (threadIdx.x % warpSize == 0) parts[threadIdx.x / warpSize] = own;
  __syncthreads();
  own = parts[0];
  for (unsigned warp = 1; warp < blockDim.x / warpSize; ++warp) own = join(own, parts[warp]);
  return own;
}

// Calls `use(token, load(token))` for this thread's share of the tokens. One block has to hide all of the
// memory's latency, so it starts many loads before it uses the first.
template <class Load, class Use>
__device__ void for_each(int begin, int end, Load load, Use use) {
  constexpr int kAhead = 8;
  for (int first = begin + threadIdx.x; first < end; first += kAhead * blockDim.x) {
    decltype(load(first)) loaded[kAhead];
#pragma unroll
    for (int index = 0; index < kAhead; ++index) {
      const int token = first + index * blockDim.x;
      loaded[index] = load(token < end ? token : first);
    }
#pragma unroll
    for (int index = 0; index < kAhead; ++index) {
      const int token = first + index * blockDim.x;
      if (token < end) use(token, loaded[index]);
    }
  }
}

// The largest `score(token, load(token))` from `begin` to `end`. Of equal ones, the first.
template <class Load, class Score>
__device__ Best best_of(int begin, int end, Load load, Score score) {
  Best best{-INFINITY, begin};
  for_each(begin, end, load, [&](int token, auto loaded) {
    const float own = score(token, loaded);
    if (own > best.score) best = {own, token};
  });
  return join_block(best, [](Best a, Best b) { return better(a, b); });
}

__device__ Best best_score(const float* scores, int begin, int end) {
  return best_of(
      begin, end, [&](int token) { return scores[token]; }, [](int, float score) { return score; });
}

template <class Term>
__device__ float sum_of(const float* scores, int begin, int end, Term term) {
  Best sum{0, 0};
  for_each(
      begin, end, [&](int token) { return scores[token]; },
      [&](int, float score) { sum.score += term(score); });
  return join_block(sum, [](Best a, Best b) { return Best{a.score + b.score, 0}; }).score;
}

// Keys are ordered as their scores are.
__device__ unsigned key_of(float score) {
  const unsigned bits = __float_as_uint(score + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// The largest key such that the scores at or above it weigh `wanted` or more, or 0 if all together do not. It
// is a radix select. The weights are integers, so that the order of the atomic sums does not matter.
template <class Weight>
__device__ unsigned threshold_of(const float* scores, int count, unsigned wanted, Weight weight_of) {
  constexpr int kBins = 2048, kGroup = 32;
  __shared__ unsigned bins[kBins], groups[kBins / kGroup], found_bin, still_wanted;
  unsigned prefix = 0, known = 0;
  for (int pass = 0; pass < 3; ++pass) {
    const int shift = pass == 0 ? 21 : pass == 1 ? 10 : 0;
    const unsigned digits = pass == 2 ? 1023 : 2047;
    for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) bins[bin] = 0;
    __syncthreads();
    for_each(
        0, count, [&](int token) { return scores[token]; },
        [&](int, float score) {
          const unsigned key = key_of(score), weight = (key & known) == prefix ? weight_of(score) : 0;
          if (weight) atomicAdd(&bins[key >> shift & digits], weight);
        });
    __syncthreads();
    for (int group = threadIdx.x; group < kBins / kGroup; group += blockDim.x) {
      unsigned sum = 0;
      for (int bin = 0; bin < kGroup; ++bin) sum += bins[group * kGroup + (bin + group) % kGroup];
      groups[group] = sum;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      int group = kBins / kGroup - 1;
      for (; group > 0 && groups[group] < wanted; --group) wanted -= groups[group];
      int bin = group * kGroup + kGroup - 1;
      for (; bin > group * kGroup && bins[bin] < wanted; --bin) wanted -= bins[bin];
      found_bin = bin;
      still_wanted = wanted;
    }
    __syncthreads();
    prefix |= found_bin << shift;
    known |= digits << shift;
    wanted = still_wanted;
  }
  return prefix;
}

// The key of the lowest score that top-k, top-p and min-p keep.
__device__ unsigned lowest_kept(const float* scores, int count, float highest, const Settings& settings) {
  unsigned lowest = 0;
  if (settings.top_k > 0 && settings.top_k < count)
    lowest = threshold_of(scores, count, settings.top_k, [](float) { return 1u; });
  if (settings.top_p < 1) {
    const auto share = [&](float score) { return key_of(score) >= lowest ? expf(score - highest) : 0.0f; };
    constexpr float kWhole = 1u << 31;
    const float scale = kWhole / sum_of(scores, 0, count, share);
    const auto weight = [&](float score) { return static_cast<unsigned>(share(score) * scale + 0.5f); };
    const unsigned wanted = static_cast<unsigned>(fmaxf(settings.top_p * kWhole, 1));
    const unsigned by_mass = threshold_of(scores, count, wanted, weight);
    if (by_mass > lowest) lowest = by_mass;
  }
  const unsigned by_ratio = settings.min_p > 0 ? key_of(highest + logf(settings.min_p)) : 0;
  return by_ratio > lowest ? by_ratio : lowest;
}

// SplitMix64's output function.
__device__ unsigned long long mixed(unsigned long long bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  return bits ^ bits >> 31;
}

// Draw number `index` of a stream, from the exponential distribution. Small draws win, so they keep all their
// digits.
__device__ float exponential(unsigned long long stream, int index) {
  const unsigned long long bits = mixed(stream + (index + 1ull) * 0x9e3779b97f4a7c15ull);
  return -log1pf(-fminf(static_cast<float>(bits | 1) * 0x1p-64f, 1 - 0x1p-24f));
}

__device__ void ban_repeated_ngrams(float* scores, int count, const int* history, int length, int size) {
  for (int first = threadIdx.x; first + size <= length; first += blockDim.x) {
    int same = 0;
    while (same < size - 1 && history[first + same] == history[length - size + 1 + same]) ++same;
    if (same == size - 1 && history[first + same] < count) scores[history[first + same]] = -INFINITY;
  }
  __syncthreads();
}

// Whisper's timestamps come in pairs and never go back. The text starts with one, and gets one wherever all
// of them together are likelier than any word.
__device__ void apply_timestamp_rules(float* scores, int count, const int* history, const Row& row,
                                      const Settings& settings) {
  const int first = settings.first_timestamp, made = row.length - settings.timestamps_from;
  const bool last_was = made >= 1 && history[row.length - 1] >= first;
  const bool opens_pair = last_was && made >= 2 && history[row.length - 2] < first;
  const int earliest = row.last_timestamp == kNone ? first : row.last_timestamp + !opens_pair;
  int latest = last_was && !opens_pair ? first - 1 : count;
  if (made == 0 && settings.most_first_timestamp != kNone) latest = first + settings.most_first_timestamp;
  const int first_word = made == 0 ? first : opens_pair ? settings.end_of_text : 0;
  for (int token = threadIdx.x; token < count; token += blockDim.x) {
    const bool banned =
        token < first ? token < first_word || token == first - 1 : token < earliest || token > latest;
    if (banned) scores[token] = -INFINITY;
  }
  __syncthreads();
  const float word = best_score(scores, 0, first).score, stamp = best_score(scores, first, count).score;
  if (stamp == -INFINITY) return;
  const float together = sum_of(scores, first, count, [&](float score) { return expf(score - stamp); });
  if (stamp + logf(together) <= word) return;
  for (int token = threadIdx.x; token < first; token += blockDim.x) scores[token] = -INFINITY;
  __syncthreads();
}

// `scores` gets the logits after all the rules. `chosen` is like `history`, but in the host's memory.
extern "C" __global__ void __launch_bounds__(1024, 1)
    choose_tokens(const float* __restrict__ logits, float* __restrict__ scores,
                  unsigned char* __restrict__ flags, const float* __restrict__ noise,
                  const Settings* __restrict__ all_settings, Row* rows, int* history, int* chosen, int* ids,
                  int* positions, int* starts, int* last, int count, int capacity) {
  const unsigned long long index = blockIdx.x;
  const Settings& settings = *all_settings;
  Row row = rows[index];
  logits += index * count;
  scores += index * count;
  flags += index * count;
  noise += index * count;
  history += index * capacity;

  int forced = row.length == 1 ? settings.forced_first : kNone;
  if (row.length == settings.forced_last_at) forced = settings.forced_last;
  const int banned = kSuppressed | (row.length == settings.suppress_first_at ? kSuppressedFirst : 0) |
                     (row.length < settings.min_length && forced == kNone ? kEndsTooEarly : 0);
  const float penalty = settings.repetition_penalty;
  const auto logit_and_flag = [&](int token) { return Best{logits[token], flags[token]}; };
  // A logit that is NaN or has overflowed wins, so that it shows.
  Best best = best_of(0, count, logit_and_flag, [&](int token, Best loaded) {
    const auto [logit, flag] = loaded;
    float score = logit;
    if (flag & kSeen) score = logit < 0 ? logit * penalty : logit / penalty;
    if (forced != kNone) score = token == forced ? 0 : -INFINITY;
    if (flag & banned) score = -INFINITY;
    scores[token] = score;
    return logit < INFINITY ? score : INFINITY;
  });
  const bool failed = best.score == INFINITY;
  const bool bans_ngrams = settings.no_repeat_ngram > 0 && forced == kNone;
  if (bans_ngrams) ban_repeated_ngrams(scores, count, history, row.length, settings.no_repeat_ngram);
  if (settings.first_timestamp != kNone) apply_timestamp_rules(scores, count, history, row, settings);
  const auto score_of = [&](int token) { return scores[token]; };
  if (settings.samples) {
    best = best_of(0, count, score_of,
                   [&](int token, float score) { return scores[token] = score / settings.temperature; });
  } else if (bans_ngrams || settings.first_timestamp != kNone) {
    best = best_score(scores, 0, count);
  }
  if (settings.samples && !failed && best.score > -INFINITY) {
    const unsigned lowest = lowest_kept(scores, count, best.score, settings);
    const unsigned long long seed =
        static_cast<unsigned long long>(settings.seed_high) << 32 | settings.seed_low;
    const unsigned long long stream =
        mixed(mixed(seed) + (index << 32 | (row.length - settings.prompt_length)));
    const float highest = best.score;
    // The largest of probability / exponential noise is a draw from the probabilities.
    best = best_of(0, count, score_of, [&](int token, float score) {
      if (key_of(score) < lowest || score == -INFINITY) return scores[token] = -INFINITY;
      return score - highest - logf(settings.has_noise ? noise[token] : exponential(stream, token));
    });
  }
  if (threadIdx.x != 0) return;

  const int token = row.finished ? settings.pad_token : best.token;
  chosen[index * capacity + row.length] = failed && !row.finished ? kNotFinite : token;
  history[row.length] = token;
  ids[index] = token;
  positions[index] = row.position;
  starts[index] = row.length;
  if (index == 0) *last = 0;
  if (token < count) {
    flags[token] |= kSeen;
    row.finished |= (flags[token] & kEnd) != 0;
  }
  if (settings.first_timestamp != kNone && token >= settings.first_timestamp) row.last_timestamp = token;
  ++row.length;
  ++row.position;
  rows[index] = row;
}
