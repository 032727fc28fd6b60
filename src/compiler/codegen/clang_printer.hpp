#pragma once

#include <string>

#include "compiler/codegen/group_printer.hpp"

namespace bitlathe::codegen {

// What HIP and SYCL share: C++ with Clang's vectors and its _Float16.
class ClangPrinter : public GroupPrinter {
 protected:
  using GroupPrinter::GroupPrinter;

  std::string intrinsic(const ir::Op& op) override;
  std::string assembly(const ir::Instruction& instruction) override;
  std::string bit_cast(ir::Type to, const std::string& value) final;

  // Each of the kernel's parameters that has values: their declarations.
  std::string declared_parameters();

 private:
  std::string vector_type(ir::Type type) final;
  std::string pointer_type(ir::Type type) final;
  std::string narrow_cast(const ir::Op& op, DType to);
  std::string as_halves(ir::Type type, const std::string& value);
};

}  // namespace bitlathe::codegen
