// The characters beyond ASCII in a kernel's source.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace bitlathe::lang {

struct Character {
  char32_t code;
  int size;  // in bytes
};

// Empty unless the text starts with valid UTF-8.
std::optional<Character> first_character(std::string_view bytes);
std::string utf8(char32_t code);

// Python takes two spellings for one name if their NFKC forms are equal. Names made of these letters are their own
// NFKC form, so comparing bytes gives Python's answer.
bool is_letter(char32_t code);

// Why a character that is no letter cannot stand in code, and what to write in its place.
std::string objection_to(char32_t code);

}  // namespace bitlathe::lang
