// The temporary tensors of a small kernel, which it keeps from call to call. Making and freeing
// them would take a tenth of its time.
#pragma once

#include "view.h"

namespace braidflow {

class Scratch {
 public:
  // While one of these lives, the kernel that runs on this thread uses the scratch, unless another
  // thread does. Make it and drop it with the GIL.
  class Use {
   public:
    explicit Use(Scratch& scratch) : outer(current) {
      current = scratch.is_taken || scratch.is_given_up ? nullptr : &scratch;
      if (current) scratch.is_taken = true, scratch.next = 0;
    }
    ~Use() {
      if (current && current->is_given_up) current->buffers.clear();
      if (current) current->is_taken = false;
      current = outer;
    }

   private:
    Scratch* outer;
  };

  // Takes the place of `aoti_torch_empty_strided`.
  static AOTITorchError empty(int64_t ndim, const int64_t* sizes, const int64_t* strides,
                              int32_t dtype, int32_t device, int32_t index,
                              AtenTensorHandle* made) {
    Scratch* scratch = current && !current->is_given_up ? current : nullptr;
    if (scratch && scratch->next < scratch->buffers.size()) {
      Buffer& buffer = scratch->buffers[scratch->next++];
      if (!std::equal(sizes, sizes + ndim, buffer.sizes.begin(), buffer.sizes.end()) ||
          !std::equal(strides, strides + ndim, buffer.strides.begin()) || dtype != buffer.dtype) {
        scratch->is_given_up = true;  // Its sizes vary.
      } else if (buffer.tensor.get()) {
        return aoti_torch_new_tensor_handle(buffer.tensor, made);
      }
      scratch = nullptr;
    }
    auto error = aoti_torch_empty_strided(ndim, sizes, strides, dtype, device, index, made);
    if (scratch && error == AOTI_TORCH_SUCCESS) scratch->keep(*made);
    return error;
  }

  // A result's memory belongs to the caller, so each call must make that tensor anew.
  static void let_go(AtenTensorHandle result) {
    if (current == nullptr) return;
    char* data = View(result).data;
    for (Buffer& buffer : current->buffers) {
      if (buffer.start <= data && data < buffer.end) buffer.tensor.reset(), buffer.end = nullptr;
    }
  }

 private:
  // A kernel with more gains nothing, and what it kept would pin the heap between large tensors.
  static constexpr int64_t MOST_BYTES = 1 << 18;

  struct Buffer {
    torch::aot_inductor::RAIIAtenTensorHandle tensor;
    std::vector<int64_t> sizes, strides;
    int32_t dtype;
    char *start, *end;
  };

  void keep(AtenTensorHandle tensor) {
    View view(tensor);
    is_given_up = (bytes += view.end() - view.data) > MOST_BYTES;
    if (is_given_up) return;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &tensor));
    std::vector<int64_t> sizes(view.sizes, view.sizes + view.ndim);
    std::vector<int64_t> strides(view.strides, view.strides + view.ndim);
    buffers.push_back({tensor, sizes, strides, view.dtype, view.data, view.end()});
    ++next;
  }

  static inline thread_local Scratch* current;
  std::vector<Buffer> buffers;  // In the order in which the kernel asks for them.
  size_t next = 0;
  int64_t bytes = 0;
  bool is_taken = false, is_given_up = false;
};

}  // namespace braidflow

#define aoti_torch_empty_strided braidflow::Scratch::empty
