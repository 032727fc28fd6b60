#pragma once

#include "llm/linear_jobs.hpp"

namespace bitlathe::llm {

// A decoder that has its vectors, while its matrices are only listed. It points to the checkpoint and the options.
struct ListedDecoder {
  ListedDecoder(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options, const Device::Facts& facts,
                Device* device);

  Decoder model;
  TensorReader tensors;
  LinearJobs jobs;
  std::vector<std::string> unused;  // patterns of the tensors that it need not read
};

// The checkpoint is as `checkpoints::name_as_model` leaves it. With no device, the result is only a description.
Decoder load_decoder(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options, const Device::Facts& facts,
                     Device* device);

}  // namespace bitlathe::llm
