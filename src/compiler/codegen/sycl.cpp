// SYCL 2020 for a compiler that is built on Clang, with a launcher that does what the runtime does for other targets.
#include "base/support/hash.hpp"
#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/codegen/clang_printer.hpp"
#include "compiler/codegen/codegen.hpp"
#include "compiler/ir/print.hpp"

namespace bitlathe::codegen {
namespace {

using ir::OpCode;

// With Intel's compiler, these few headers take half the time of the whole.
constexpr std::string_view sycl_file = R"(#pragma once
#if {10}__has_include(<sycl/group_barrier.hpp>)
#include <sycl/atomic_ref.hpp>
#include <sycl/group_barrier.hpp>
#include <sycl/queue.hpp>
#else
#include <sycl/sycl.hpp>
#endif
#include <stdexcept>

// The runtime knows a kernel by its name alone, so that must differ from any other's in the process.
namespace {0}_{9} {{
{1}
inline void block(const sycl::nd_item<3>& item, unsigned char* shared,{2}) {{
#pragma clang fp contract(off) reassociate(off)
{3}}}

inline sycl::event submit(sycl::queue& queue, const long long* grid,{2}) {{
  struct alignas(128) Line {{ unsigned char bytes[128]; }};
  const sycl::range<3> threads(1, 1, {4}), blocks(grid[2], grid[1], grid[0]);
  return queue.submit([&](sycl::handler& handler) {{
    sycl::local_accessor<Line, 1> lines({5}, handler);
    handler.parallel_for(sycl::nd_range<3>(blocks * threads, threads), [=](sycl::nd_item<3> item) {{
      block(item, lines[0].bytes, {6});
    }});
  }});
}}

inline sycl::event launch(sycl::queue& queue,{2}) {{
{7}  if (grid[0] < 0 || grid[1] < 0 || grid[2] < 0) throw std::invalid_argument("the grid has a negative extent");
  return grid[0] == 0 || grid[1] == 0 || grid[2] == 0 ? sycl::event() : submit(queue, grid, {6});
}}

#ifdef BITLATHE_PACKED
extern "C" void {0}_packed(sycl::queue* queue, const unsigned long long* values, const long long* grid, int* failure) {{
  submit(*queue, grid, {8}failure);
}}
#endif
}}

inline constexpr auto& {0} = {0}_{9}::launch;
)";

class SyclPrinter final : public ClangPrinter {
 public:
  explicit SyclPrinter(const ir::Kernel& kernel) : ClangPrinter(kernel, {"inline", 16}) {}

  std::string print(const std::string& symbol) {
    const std::string parameters = declared_parameters();
    std::string names;
    std::string unpacked;
    for (int position = 0; const ir::Parameter& parameter : kernel().parameters) {
      for (const ir::Value value : parameter.values) {
        names += whole(value) + ", ";
        unpacked += text("unpacked<{}>(values + {}), ", type_name(kernel().type(value)), position++);
      }
    }
    helper("unpacked", "template <class T>",
           "T unpacked(const void* from) { T value; __builtin_memcpy(&value, from, sizeof value); return value; }");
    const std::string body = block();
    const std::string checks = setup();
    return text(sycl_file, symbol, definitions(), parameters, body, kernel().threads,
                std::max<std::int64_t>(ceil_div(shared_bytes(), 128), 1), names + "failure", checks, unpacked,
                hash(definitions() + parameters + body + std::to_string(kernel().threads)), uses_more_ ? "0 && " : "");
  }

 private:
  static std::string require(const std::string& condition, std::string_view message) {
    return text("  if (!({})) throw std::invalid_argument({});\n", condition, quoted(message));
  }

  // What the kernel takes for granted of a tensor, as Executable::bind checks it.
  std::string layout_checks(const ir::Parameter& tensor) {
    if (tensor.rank == 0 || tensor.values.empty()) return {};
    const std::string columns = whole(tensor.values[tensor.rank]);
    std::string condition = text("({} == 1 || {} <= 1)", whole(tensor.values.back()), columns);
    if (!tensor.aligned)
      return tensor.kind == ir::Parameter::Kind::dense_tensor
                 ? require(condition, tensor.name + "'s last stride must be 1")
                 : "";
    const int chunk = 16 / size_of(tensor.dtype);
    condition += text(" && (unsigned long){} % 16 == 0 && {} % {} == 0", whole(tensor.values[0]), columns, chunk);
    for (int axis = 1; axis < tensor.rank; ++axis)
      condition += text(" && ({} <= 1 || {} % {} == 0)", whole(tensor.values[axis]),
                        whole(tensor.values[tensor.rank + axis]), chunk);
    return require(
        condition,
        text("{0} needs rows of whole, aligned 16-byte chunks; else compile with {0}.aligned=False", tensor.name));
  }

  std::string setup() {
    std::string lines = join(kernel().parameters, "", [&](const ir::Parameter& one) { return layout_checks(one); });
    for (const ir::Op& op : kernel().setup.ops)
      lines +=
          op.code == OpCode::assertion ? require(whole(op.operands[0]), ir::failure_of(op)) : statements({.ops = {op}});
    return lines + text("  const long long grid[] = {{{}}};\n",
                        join(kernel().setup.yields, ", ", [&](ir::Value value) { return whole(value); }));
  }

  std::string atomic_at(const std::string& type, const std::string& place) {
    define("Atomic",
           "template <class T>\nusing Atomic = sycl::atomic_ref<T, sycl::memory_order::relaxed, "
           "sycl::memory_scope::device>;");
    return text("Atomic<{}>({})", type, place);
  }

  std::string compare_and_swap() override {
    return helper("compare_and_swap", "template <class T, class Expected, class Wanted>",
                  text("T compare_and_swap(T* place, Expected expected, Wanted wanted) {{\n  T found = expected;\n"
                       "  {}.compare_exchange_strong(found, wanted);\n  return found;\n}}",
                       atomic_at("T", "*place")));
  }

  std::string assembly(const ir::Instruction& instruction) override {
    const std::string statement = ClangPrinter::assembly(instruction);
    uses_more_ |= statement.find("sycl::") != std::string::npos;
    return statement;
  }

  std::string intrinsic(const ir::Op& op) override {
    switch (op.code) {
      case OpCode::thread_index: return "(int)item.get_local_id(2)";
      case OpCode::block_index: return text("(int)item.get_group({})", 2 - op.number);
      case OpCode::atomic:
        if (kernel().type(op.operands[1]).size() == 2) return swap_half(op, compare_and_swap());
        if (is_swap(op) || is_float(kernel().type(op.operands[1]).dtype)) return swap_loop(op, compare_and_swap());
        return text("{}.fetch_{}({})", atomic_at(type_name(kernel().type(op.operands[1])), pointee(op.operands[0])),
                    name_of(static_cast<OpCode>(op.number)).substr(0, 3), whole(op.operands[1]));
      case OpCode::fence:
        uses_more_ = true;
        return "sycl::atomic_fence(sycl::memory_order::acq_rel, sycl::memory_scope::device)";
      case OpCode::barrier: return "sycl::group_barrier(item.get_group())";
      case OpCode::print: throw compile_error(op.where, "a kernel for SYCL cannot print; run it on the simulator");
      default: return ClangPrinter::intrinsic(op);
    }
  }

  bool uses_more_ = false;  // than those few headers have
};

}  // namespace

std::string sycl_source(const ir::Kernel& kernel, const std::string& symbol) {
  return SyclPrinter(kernel).print(symbol);
}

}  // namespace bitlathe::codegen
