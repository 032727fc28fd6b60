#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/support/source.hpp"

namespace bitlathe::lang {

struct Token {
  enum class Kind : std::uint8_t { word, number, string, prefixed_string, symbol, newline, indent, dedent, end };

  Kind kind;
  int offset;
  std::string text = {};  // of a string: what it holds
};

// Python's tokens. The whole text may be indented, as a method cut from its class is.
std::vector<Token> tokenize(const std::shared_ptr<const SourceFile>& file);

}  // namespace bitlathe::lang
