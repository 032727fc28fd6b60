#pragma once

#include <cstdint>
#include <vector>

#include "runtime/hardware/cuda_driver.hpp"

namespace bitlathe::cuda {

// A range of a card's addresses, which gets memory from its start as it is needed. So it grows without moving.
class Reservation {
 public:
  Reservation(Handle context, int device, std::int64_t size);
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation();

  [[nodiscard]] void* address() const { return address_; }

  // Gives the driver's status.
  [[nodiscard]] int commit(std::int64_t first_bytes);

 private:
  [[nodiscard]] void* at(std::int64_t offset) const { return static_cast<std::byte*>(address_) + offset; }

  Handle context_;
  AllocationProperties properties_;
  std::int64_t unit_ = 0;
  std::int64_t size_ = 0;
  void* address_ = nullptr;
  std::vector<std::int64_t> ends_{0};  // of the pieces that are mapped
};

}  // namespace bitlathe::cuda
