#pragma once

namespace tensoracle::core {

// Which implementation of a hash runs. Only tests ask for the portable one.
enum class Instructions { best, portable };

}  // namespace tensoracle::core
