#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "compiler/ir/ir.hpp"

namespace bitlathe::codegen {

struct Dialect {
  std::string_view qualifiers;  // go before each helper function
  int line_size;                // a thread's larger arrays start at a multiple of it
  std::string_view long_integer = "long long";
  std::string_view early = "&";  // marks a result that assembly writes before it has read all operands
};

// What the C-like targets share: names, scalar arithmetic and control flow.
class CPrinter {
 public:
  CPrinter(const CPrinter&) = delete;
  CPrinter& operator=(const CPrinter&) = delete;
  virtual ~CPrinter() = default;

 protected:
  CPrinter(const ir::Kernel& kernel, const Dialect& dialect);

  // The name of a vector type, defined on first use.
  virtual std::string vector_type(ir::Type type) = 0;
  virtual std::string pointer_type(ir::Type type);
  virtual std::string bit_cast(ir::Type to, const std::string& value);
  // Lines that each turn of a loop starts with.
  virtual std::string turn_start(const ir::Op& /*loop*/, std::string_view /*margin*/) { return {}; }
  // The operations that are not printed here: an expression, or a statement without its semicolon.
  virtual std::string special(const ir::Op& op) = 0;
  // The statements of the function that runs an instruction's native form and leaves `result`.
  virtual std::string assembly(const ir::Instruction& instruction) = 0;

  [[nodiscard]] const ir::Kernel& kernel() const { return *kernel_; }
  [[nodiscard]] const std::string& definitions() const { return definitions_; }

  std::string type_name(ir::Type type);
  std::string operand(ir::Value value);                                      // safe inside any expression
  std::string whole(ir::Value value);                                        // without outer brackets
  std::string pointee(ir::Value pointer);                                    // "total_1[3]"
  std::string declare(ir::Value value);                                      // "int lane_1"
  std::string define(const std::string& name, std::string_view definition);  // once, at the top; returns the name
  std::string helper(const std::string& name, std::string_view head, std::string_view rest);
  std::string statements(const ir::Region& region, int depth = 1);

  // Of a tile, in the block's shared memory.
  [[nodiscard]] std::int64_t shared_offset(const ir::Op& allocation) const;

  std::string printf_arguments(const ir::Op& print);
  // An atomic operation as a loop around `swap(place, expected, wanted)`, which returns the integer that it found.
  // A compare-and-swap is one call of it.
  std::string swap_loop(const ir::Op& atomic, std::string_view swap);
  // A compare-and-swap of 16 bits, for a target whose `swap` has only 32.
  std::string swap_half(const ir::Op& atomic, std::string_view swap);
  static bool is_swap(const ir::Op& atomic) { return static_cast<ir::OpCode>(atomic.number) == ir::OpCode::equal; }

  // A native form that is an expression, with each operand as `passed` spells it.
  std::string form_expression(const ir::Instruction& instruction, const std::function<std::string(ir::Value)>& passed);
  // One that is assembly, in GNU's syntax. `escaped` are the signs that take a '%'. `bound` gives a constraint, and
  // what goes with it, for a value of a type.
  using Binding = std::function<std::pair<std::string, std::string>(ir::Type, const std::string& value)>;
  std::string form_assembly(const ir::Instruction& instruction, std::string_view escaped, const Binding& bound,
                            std::vector<std::string> clobbers = {});

  // A C string literal.
  static std::string quoted(std::string_view content);

 private:
  std::string unique(std::string_view name);
  [[nodiscard]] std::string_view long_suffix() const { return dialect_.long_integer == "long" ? "l" : "ll"; }
  std::string literal(DType dtype, ir::Bits bits);
  std::string arithmetic(const ir::Op& op);
  std::string cast(const ir::Op& op);
  std::string call(const ir::Op& op);
  std::string expression(const ir::Op& op);
  std::string statement(const ir::Op& op, int depth);

  const ir::Kernel* kernel_;
  Dialect dialect_;
  std::string definitions_;
  std::set<std::string> defined_;
  std::vector<int> uses_;
  std::vector<std::string> spellings_;  // of each value: its variable, or the expression that stands for it
  std::vector<bool> inlined_;
  std::map<int, std::string> subscripts_;  // of the addresses that are inlined
  std::map<std::string, int, std::less<>> name_counts_;
  std::map<std::int64_t, std::string> instruction_names_;
};

}  // namespace bitlathe::codegen
