#define FMT_HEADER_ONLY
#include "base/support/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace bitlathe {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string join(std::span<const std::string> items, std::string_view separator) {
  return join(items, separator, [](const std::string& item) { return item; });
}

std::string bracketed(std::span<const std::int64_t> numbers) {
  return "[" + join(numbers, ", ", [](std::int64_t number) { return std::to_string(number); }) + "]";
}

std::string normalized(std::string_view name) {
  constexpr std::string_view blanks = " \t\r\n";
  name.remove_prefix(std::min(name.find_first_not_of(blanks), name.size()));
  std::string result(name.substr(0, name.find_last_not_of(blanks) + 1));
  for (char& letter : result) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return result;
}

}  // namespace bitlathe
