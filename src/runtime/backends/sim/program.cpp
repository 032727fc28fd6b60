#include "runtime/backends/sim/program.hpp"

#include <utility>

namespace bitlathe::sim {

using ir::OpCode;

Program::Program(const ir::Kernel& source) : kernel(&source), registers_of_(source.values.size(), -1) {
  for (const ir::Parameter& parameter : source.parameters) {
    for (const ir::Value value : parameter.values) place(value);
  }
  for (const ir::TensorMap& map : source.tensor_maps) place(map.handle);
  for (const ir::Instruction& instruction : source.instructions) instructions.push_back(translate(instruction.body));
  body = translate(source.body);
}

int Program::place(ir::Value value) {
  if (registers_of_[value.id] < 0) {
    const ir::Type type = kernel->type(value);
    registers_of_[value.id] = std::exchange(register_count, register_count + (type.is_pointer() ? 1 : type.lanes));
    if (kernel->info(value).constant) constants.push_back(value);
  }
  return registers_of_[value.id];
}

Step Program::translate(const ir::Op& op) {
  Step step{&op};
  for (const ir::Value operand : op.operands) step.operands.push_back(place(operand));
  for (const ir::Region& region : op.regions) step.regions.push_back(translate(region));
  if (op.code == OpCode::store) step.type = kernel->type(op.operands[1]);
  if (!op.result) return step;
  step.type = kernel->type(*op.result);
  step.result = place(*op.result);
  if (is_binary(op.code)) step.function = ir::binary_function(op.code, kernel->type(op.operands[0]).dtype);
  if (op.code == OpCode::cast) step.function = ir::cast_function(kernel->type(op.operands[0]).dtype, step.type.dtype);
  if (op.code == OpCode::allocate) {
    std::vector<Tile>& tiles = step.type.space == ir::Space::shared ? shared_tiles : local_tiles;
    step.tile = static_cast<int>(tiles.size());
    const std::string& name = kernel->info(*op.result).name;
    tiles.push_back({name.empty() ? "the tile of " + op.where.position() : name, op.number * step.type.size()});
  }
  return step;
}

std::vector<Step> Program::translate(const ir::Region& region) {
  std::vector<Step> steps;
  steps.reserve(region.ops.size());
  for (const ir::Value argument : region.arguments) place(argument);
  for (const ir::Op& op : region.ops) steps.push_back(translate(op));
  for (const ir::Value value : region.yields) place(value);
  return steps;
}

}  // namespace bitlathe::sim
