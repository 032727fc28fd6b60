// Which of a checkpoint's tensors make up its quantized layers.
#pragma once

#include "checkpoints/quantization_config.hpp"

namespace bitlathe::checkpoints {

// Puts each layer in the place of its parts. With our own method, the names of other formats mean nothing.
void gather_layers(Entries& entries, const Quantization& quantization, const Settings& metadata, const Audit& audit);

// Whether it is quantized in another library's format. Beside our own weights, users may keep any array.
bool is_foreign_layer(const Entry& entry);

// Has the audit judge each tensor whose name lies under such a layer's, but for those whose names end in `spared`.
void check_side_tensors(Entries& entries, const Audit& audit, std::optional<std::string_view> spared = {});

}  // namespace bitlathe::checkpoints
