// Where one run's inputs and outputs lie. Kernels use the caller's arrays if they can, and otherwise copies that follow
// the arena.
#pragma once

#include "bitlathe/model.hpp"
#include "graph/plan.hpp"
#include "graph/program.hpp"
#include "graph/result_pool.hpp"

namespace bitlathe::graph {

struct RunOptions {
  enum class Home : std::uint8_t { host, device, scratch };    // of new results; scratch is for the same stream alone
  enum class Ending : std::uint8_t { waits, checks, queues };  // `checks` waits only if indices are checked

  Stream stream = nullptr;
  Home home = Home::device;
  Ending ending = Ending::waits;
  std::span<const std::optional<ArrayView>> out = {};  // for each output, where the caller wants it
  std::span<const std::string> out_names = {};
  ResultPool* pool = nullptr;
  Allocator allocate = {};
};

bool is_dense(const ArrayView& view);

// Of a dense array.
void copy_in(Device& device, void* place, const ArrayView& array, Stream stream);
void copy_out(Device& device, const ArrayView& array, const void* place, Stream stream);

Array new_result(Device& device, DType dtype, const Shape& shape, const RunOptions& options);

class Ports {
 public:
  // With `may_specialize`, a GPU gets kernels for the strides of large arrays.
  Ports(Device& device, std::span<const Input> inputs, const RunOptions& options, bool may_specialize);

  // As Call has them.
  [[nodiscard]] std::vector<Shape> pitches() const;

  // Makes the results, and returns how much memory the run needs beside the caller's.
  std::int64_t lay_out(const Plan& plan, const Point& point);

  // Queues the copies of inputs into that memory.
  Binding bind(std::byte* memory);

  // Queues the copies out of it.
  std::vector<Array> finish(const Binding& binding);

 private:
  struct Port {
    const ArrayView* array = nullptr;
    bool is_in_place = false;
    std::optional<std::int64_t> copy = {};  // its offset
    std::int64_t span = 0;                  // of an output, in bytes
  };

  [[nodiscard]] bool can_use(const ArrayView& array) const;
  [[nodiscard]] bool is_overwritten(std::size_t input) const;
  void add_result(std::size_t number);

  Device* device_;
  std::span<const Input> inputs_;
  const RunOptions* options_;
  bool may_specialize_;
  std::vector<Port> ports_;
  const Plan* plan_ = nullptr;
  Point point_;
  std::vector<Array> results_;
  std::map<const std::byte*, std::size_t> given_outputs_;  // the caller's that are written in place, by address
};

}  // namespace bitlathe::graph
