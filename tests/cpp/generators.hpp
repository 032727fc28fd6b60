#pragma once

#include <rapidcheck.h>

#include <cstdint>

namespace bitlathe {

inline std::int64_t between(std::int64_t low, std::int64_t high) {
  return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
}

}  // namespace bitlathe
