// Where a tensor's elements lie.
#pragma once

#include <torch/csrc/inductor/cpp_wrapper/cpu.h>

namespace braidflow {

struct View {
  char* data;
  int64_t ndim, *sizes, *strides;
  int32_t dtype;

  explicit View(AtenTensorHandle tensor) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data)));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &ndim));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
  }

  char* end() const {
    int64_t reach = 1;
    for (int64_t axis = 0; axis < ndim; ++axis) {
      if (sizes[axis] == 0) return data;
      reach += (sizes[axis] - 1) * strides[axis];
    }
    return data + reach * aoti_torch_dtype_element_size(dtype);
  }
};

}  // namespace braidflow
