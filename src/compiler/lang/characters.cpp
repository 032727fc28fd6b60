#include "compiler/lang/characters.hpp"

#include <array>
#include <bit>

#include "base/support/text.hpp"

namespace bitlathe::lang {
namespace {

// The first and the last of each run.
constexpr std::u32string_view letters =
    U"\u00C0\u00D6\u00D8\u00F6\u00F8\u0131\u0134\u013E\u0141\u0148\u014A\u017E"  // Latin
    U"\u0180\u01C3\u01CD\u01F0\u01F4\u02AF\u1E00\u1E99\u1E9E\u1EFF"
    U"\u0386\u0386\u0388\u038A\u038C\u038C\u038E\u03A1\u03A3\u03CE"  // Greek
    U"\u0400\u0481\u048A\u052F"                                      // Cyrillic
    U"\u0531\u0556\u0561\u0586\u10D0\u10FA"                          // Armenian and Georgian
    U"\u05D0\u05EA\u0620\u064A\u0679\u06D3"                          // Hebrew and Arabic
    U"\u0904\u0939\u093D\u094D\u0901\u0903"                          // Devanagari
    U"\u3005\u3007\u3041\u3096\u30A1\u30FA\u30FC\u30FE"              // kana
    U"\u3400\u4DBF\u4E00\u9FFF\U00020000\U0002A6DF"                  // Han
    U"\uAC00\uD7A3";                                                 // Hangul

struct Stray {
  std::u32string_view codes;
  std::string_view cause;
};

constexpr std::array<Stray, 12> strays{{
    {U"\u2018\u2019\u201A\u201C\u201D\u201E", "is a curly quote; write ' or \""},
    {U"\u00A0\u2007\u202F", "is a no-break space; write a plain one"},
    {U"\u2002\u2003\u2009\u200A\u3000", "is a typographic space; write a plain one"},
    {U"\u00AD\u200B\u200C\u200D\u200E\u200F\u2028\u2029\u2060\uFEFF", "is an invisible character; delete it"},
    {U"\u2212", "is the Unicode minus sign; write -"},
    {U"\u2010\u2011\u2012\u2013\u2014", "is a dash; write -"},
    {U"\u00D7\u00B7\u2217\u22C5", "is a multiplication sign; write *"},
    {U"\u00F7\u2215", "is a division sign; write / or //"},
    {U"\u2260\u2264\u2265", "is a mathematical sign; write !=, <= or >="},
    {U"\u00B2\u00B3", "is a superscript; write ** and the exponent"},
    {U"\u00B5", "is the micro sign, which Python takes for the Greek letter \u03BC (U+03BC); write that"},
    {U"\u03D1\u03D5\u03F5", "is a variant that Python takes for \u03B8, \u03C6 or \u03B5; write that letter"},
}};

std::string cause_of(char32_t code) {
  for (const Stray& stray : strays) {
    if (stray.codes.find(code) != std::u32string_view::npos) return std::string(stray.cause);
  }
  if (code >= 0xFF01 && code <= 0xFF5E) return text("is a full-width character; write {}", utf8(code - 0xFEE0));
  if (code >= 0x300 && code <= 0x36F) return "is a combining accent; write the accented letter as one character";
  return "may only stand in a comment or a string: it is not among the letters that a kernel's names can have";
}

}  // namespace

// 0xxxxxxx, 110xxxxx 10xxxxxx, 1110xxxx 10xxxxxx 10xxxxxx, or 11110xxx and three more
std::optional<Character> first_character(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  const int size = std::countl_one(lead);
  if (size == 0) return Character{lead, 1};
  const std::string_view spelling = bytes.substr(0, size);
  char32_t code = lead & (0x7F >> size);
  for (const char byte : spelling.substr(1)) code = code << 6 | (byte & 0x3F);
  const bool exists = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
  return exists && utf8(code) == spelling ? std::optional(Character{code, size}) : std::nullopt;
}

std::string utf8(char32_t code) {
  if (code < 0x80) return {static_cast<char>(code)};
  const int more = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  std::string bytes{static_cast<char>(0xFF80 >> more | code >> 6 * more)};
  for (int left = more; left-- > 0;) bytes += static_cast<char>(0x80 | (code >> 6 * left & 0x3F));
  return bytes;
}

bool is_letter(char32_t code) {
  for (std::size_t run = 0; run < letters.size(); run += 2) {
    if (code >= letters[run] && code <= letters[run + 1]) return true;
  }
  return false;
}

std::string objection_to(char32_t code) {
  const bool is_control = code < 0xA0;
  return text("{}U+{:04X} {}", is_control ? "" : text("'{}' ", utf8(code)), static_cast<unsigned>(code),
              cause_of(code));
}

}  // namespace bitlathe::lang
