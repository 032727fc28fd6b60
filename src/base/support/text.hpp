#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace bitlathe {

// fmt's machinery is compiled once, behind this function, so that it neither slows each file nor needs libfmt.so.
std::string format_packed(fmt::string_view pattern, fmt::format_args arguments);

template <typename... Arguments>
std::string text(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  return format_packed(pattern, fmt::make_format_args(arguments...));
}

// The items of a range, each turned into text by `show`, with `separator` between them.
template <typename Range, typename Show>
std::string join(const Range& items, std::string_view separator, const Show& show) {
  std::string result;
  std::string_view gap;
  for (const auto& item : items) {
    result.append(gap).append(show(item));
    gap = separator;
  }
  return result;
}

std::string join(std::span<const std::string> items, std::string_view separator);

// "[2, 3]"
std::string bracketed(std::span<const std::int64_t> numbers);

// Names that users type are compared in this form: no surrounding blanks, and lower case.
std::string normalized(std::string_view name);

}  // namespace bitlathe
