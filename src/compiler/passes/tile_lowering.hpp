// Operations on tiles become calls of kernels/tiles/, which says what each thread does.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "compiler/lang/elaborator.hpp"
#include "compiler/passes/rewriter.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {

class TileLowering {
 public:
  TileLowering(ir::Kernel& kernel, const Target& target);
  TileLowering(const TileLowering&) = delete;
  TileLowering& operator=(const TileLowering&) = delete;
  ~TileLowering() = default;

  void run();

 private:
  using Object = lang::Object;

  // A loop's last product goes on until the first of the next turn, which may be itself, has started.
  struct Overlap {
    const ir::Op* first = nullptr;
    const ir::Op* trailing = nullptr;
  };

  // lower_tiles.cpp. Each takes operations and values as they were before this pass.
  static Object callback(std::function<Object(const lang::Objects&)> run);
  Object method(const Object& object, const std::string& name, lang::Objects arguments = {});
  Object spread_object(const ir::Tile& tile);
  Object tile_object(ir::Value tile);
  ir::Value cells_of(const Object& tile);
  Object side_of(const ir::Op& copy, ir::CopyOperand side);
  std::optional<ir::Value> lower(const ir::Op& op);
  ir::Value element(const ir::Op& op);
  void parallel(const ir::Op& op);
  void gemm(const ir::Op& op, bool trails);

  // lower_pipelines.cpp
  void specialize();
  void produce(const ir::Op& copy);
  void start_copies(const ir::Op& loop, const lang::Objects& turn_and_slot);
  [[nodiscard]] Overlap overlap_in(const ir::Op& loop) const;
  void finish_trailing(const ir::Op& product);
  void turn(const ir::Op& loop, ir::Value counter, const Overlap& overlap);
  void pipelined_loop(const ir::Op& loop);

  ir::Kernel* kernel_;
  Uses uses_;
  lang::Elaborator e_;
  Rewriter rewriter_;
  bool has_wgmma_;
  std::map<ir::Value, Object> local_indices_;  // of the arguments of T.parallel, among the thread's own elements
  std::map<ir::Value, Object> slots_;          // which of its stages each staged tile now means
  std::map<ir::Value, Object> rings_;          // of the tiles with a producer warp
  std::set<const ir::Op*> producer_ops_;       // what the producer warp runs; empty unless its code is being emitted
};

}  // namespace bitlathe::passes
