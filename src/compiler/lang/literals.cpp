#include "compiler/lang/literals.hpp"

#include <charconv>
#include <cstdint>
#include <utility>

#include "base/support/text.hpp"
#include "compiler/lang/characters.hpp"

namespace bitlathe::lang {
namespace {

constexpr auto none = std::string_view::npos;

// One or more digits, with single underscores between them.
bool is_digits(std::string_view spelling, int base = 10) {
  const std::string_view allowed = std::string_view("_0123456789abcdef").substr(0, base + 1);
  return !spelling.empty() && spelling.find_first_not_of(allowed) == none && spelling.front() != '_' &&
         spelling.back() != '_' && spelling.find("__") == none;
}

// Takes a character's code off the front: exactly `count` hexadecimal digits, or up to `count` octal ones.
std::optional<char32_t> take_code(std::string_view& rest, int count, int base) {
  const std::string_view digits = rest.substr(0, count);
  std::uint32_t code = 0;
  const auto taken = std::from_chars(digits.begin(), digits.end(), code, base).ptr - digits.begin();
  rest.remove_prefix(taken);
  return (base == 8 || taken == count) && code <= 0x10FFFF ? std::optional<char32_t>(code) : std::nullopt;
}

}  // namespace

bool is_number(std::string_view spelling) {
  const std::string lower = normalized(spelling);
  std::string_view rest = lower;
  for (const auto& [prefix, base] : {std::pair("0x", 16), {"0o", 8}, {"0b", 2}}) {
    if (rest.starts_with(prefix)) return is_digits(rest.substr(lower[2] == '_' ? 3 : 2), base);
  }
  if (rest.find_first_of(".e") == none) return is_digits(rest, rest[0] == '0' ? 1 : 10);
  if (const std::size_t e = rest.find('e'); e != none) {
    if (!is_digits(rest.substr(e + (lower[e + 1] == '+' || lower[e + 1] == '-' ? 2 : 1)))) return false;
    rest = rest.substr(0, e);
  }
  const std::size_t point = rest.find('.');
  if (point == none) return is_digits(rest);
  return (point == 0 || is_digits(rest.substr(0, point))) &&
         (point + 1 == rest.size() || is_digits(rest.substr(point + 1)));
}

std::optional<std::string> unescaped(std::string_view spelling) {
  constexpr std::string_view letters = "abfnrtv\\'\"";
  constexpr std::string_view meanings = "\a\b\f\n\r\t\v\\'\"";
  std::string content;
  for (std::size_t slash = spelling.find('\\'); slash != none; slash = spelling.find('\\')) {
    content += spelling.substr(0, slash);
    const char letter = spelling[slash + 1];
    const bool octal = letter >= '0' && letter <= '7';
    spelling.remove_prefix(slash + (octal ? 1 : 2));
    if (octal || letter == 'x' || letter == 'u' || letter == 'U') {
      const auto code = take_code(spelling, octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : 8, octal ? 8 : 16);
      if (!code) return std::nullopt;
      content += utf8(*code);
    } else if (letter == 'N') {
      return std::nullopt;
    } else if (letters.find(letter) != none) {
      content += meanings[letters.find(letter)];
    } else if (letter != '\n') {
      content += {'\\', letter};
    }
  }
  return content.append(spelling);
}

}  // namespace bitlathe::lang
