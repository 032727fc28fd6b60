// Source text -> IR.
//
// The front end runs a kernel's source as Python would. Whatever is known while compiling (constants, types, tuples,
// layouts, functions, classes) is used up in that run; whatever is not leaves operations in the IR.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "compiler/ir/ir.hpp"
#include "compiler/ir/target.hpp"

namespace bitlathe::lang {

// The value of a `T.const` parameter. The empty alternative is None.
using Constant = std::variant<std::monostate, bool, std::int64_t, double, std::string, DType>;

// Keys are parameter names. "x.dtype" gives the type of a `T.any` tensor, a tensor set to None is left out,
// "n.fixed" makes a constant of the number n, and "plan.stages" makes `plan` an object with that attribute.
using Constants = std::map<std::string, Constant>;

// Files that run one after another, in one scope.
using Program = std::vector<std::shared_ptr<const SourceFile>>;

// Launching a kernel that is already compiled needs only what precedes its grid. A formula is no kernel, but a plain
// function with such parameters, and its result stands for the grid.
enum class Portion : std::uint8_t { whole, launch, formula };

// The kernel called `name`; or, if that is empty, the program's only one.
ir::Kernel elaborate(const Program& program, std::string_view name, const Constants& constants, const Target& target,
                     Portion portion = Portion::whole);

// "64", "True", "None", "0.5" or "float16" as what it spells; any other text as itself.
Constant parse_constant(std::string_view spelling);
std::string to_string(const Constants& constants);

// The files of kernels/, built into the library. "quant.packing" is imported as `bitlathe.kernels.quant.packing`.
struct LibraryFile {
  std::string_view module;
  std::string_view text;
};
std::span<const LibraryFile> library_files();
std::shared_ptr<const SourceFile> library_source(std::string_view module);  // null if there is none

}  // namespace bitlathe::lang
