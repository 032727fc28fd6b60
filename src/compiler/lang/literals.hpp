// How Python spells numbers, and the escapes in strings.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace bitlathe::lang {

// Whether this is an integer or a float, however large.
bool is_number(std::string_view spelling);

// What the text between a string's quotes stands for. Empty if an escape is malformed, or is \N{...}.
std::optional<std::string> unescaped(std::string_view spelling);

}  // namespace bitlathe::lang
