// The syntax tree of the tile language, a subset of Python.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/support/source.hpp"

namespace bitlathe::lang {

inline constexpr int max_nesting = 200;

struct Node {
  // Each comment lists the children; a quoted word is the node's text.
  enum class Kind : std::uint8_t {
    absent,         // stands for a part that was left out
    name,           // "name"
    number,         // "digits"
    string,         // "content"
    tuple,          // items...; lists are tuples too
    attribute,      // object "name"
    subscript,      // object, index
    slice,          // begin, end
    call,           // callee, arguments...
    keyword,        // "name" value
    starred,        // an argument whose items are the arguments
    unary,          // "operator" operand
    binary,         // left "operator" right
    conditional,    // condition, if true, if false
    comprehension,  // item, then a clause for each `for`
    clause,         // target, iterable, condition

    block,        // statements...
    assign,       // target, value
    field,        // "name" annotation
    update,       // target "operator" value
    leave,        // "return" value, "break" or "continue"
    branch,       // condition, block, block
    for_loop,     // target, iterable, block
    while_loop,   // condition, block
    with,         // target, value, block
    assertion,    // condition, message
    function,     // "name" tuple of parameters, block, decorators...
    parameter,    // "name" annotation, default
    rest,         // "name" of the parameter with a star, and two absent children
    class_,       // "name" block
    import,       // "module" name to bind
    import_from,  // "module" a keyword for each name to bind, whose value is the name to take
  };

  Kind kind = Kind::absent;
  int offset = 0;
  std::string text = {};
  std::vector<Node> children = {};
  int height = 1;

  const Node& operator[](std::size_t child) const { return children[child]; }
  [[nodiscard]] bool present() const { return kind != Kind::absent; }
};

// The file as a block. What stands under `if __name__ == "__main__":` is for Python alone, and is skipped.
Node parse(const std::shared_ptr<const SourceFile>& file);

}  // namespace bitlathe::lang
