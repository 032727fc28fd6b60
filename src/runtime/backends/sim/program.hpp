#pragma once

#include <cstdint>
#include <vector>

#include "compiler/ir/arithmetic.hpp"
#include "compiler/ir/ir.hpp"

namespace bitlathe::sim {

// An operation with its values turned into registers. A register holds one lane of a vector for a whole warp.
struct Step {
  const ir::Op* op;
  ir::Type type = {};  // of the result; for a store, of the value
  int result = 0;
  std::vector<int> operands = {};
  ir::LaneFunction function = nullptr;
  int tile = 0;  // which of the shared or the local tiles it allocates
  std::vector<std::vector<Step>> regions = {};
};

struct Tile {
  std::string name;
  std::int64_t size;
};

class Program {
 public:
  explicit Program(const ir::Kernel& source);

  [[nodiscard]] int register_of(ir::Value value) const { return registers_of_[value.id]; }

  const ir::Kernel* kernel;
  int register_count = 0;
  std::vector<ir::Value> constants;
  std::vector<Tile> shared_tiles;
  std::vector<Tile> local_tiles;
  std::vector<std::vector<Step>> instructions;
  std::vector<Step> body;

 private:
  int place(ir::Value value);
  Step translate(const ir::Op& op);
  std::vector<Step> translate(const ir::Region& region);

  std::vector<int> registers_of_;
};

}  // namespace bitlathe::sim
