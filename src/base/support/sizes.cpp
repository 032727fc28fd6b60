#include "base/support/sizes.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/support/error.hpp"

namespace bitlathe {

std::int64_t size_named(std::string_view name, std::string_view given) {
  constexpr std::string_view prefixes = "kmgt";
  std::istringstream words(normalized(given));
  double number = -1;
  std::string unit;
  std::string rest;
  const bool is_number = static_cast<bool>(words >> number);
  words >> unit >> rest;
  const std::size_t prefix = unit.empty() ? std::string::npos : prefixes.find(unit[0]);
  if (prefix != std::string::npos) {
    unit.erase(0, 1);
    number *= std::pow(unit.starts_with('i') ? 1024 : 1000, prefix + 1);
    if (unit.starts_with('i')) unit.erase(0, 1);
  }
  if (!is_number || number < 0 || !(unit.empty() || unit == "b") || !rest.empty())
    throw value_error("{} is '{}', but must be a number of bytes, or a size such as '256MB' or '1.5GiB'", name, given);
  return static_cast<std::int64_t>(std::min(number, 0x1p62));
}

}  // namespace bitlathe
