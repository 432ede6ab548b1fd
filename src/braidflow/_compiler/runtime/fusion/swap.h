// The usual case of `Link.swap` in _tensor/comm/shared_memory.py: the peer sends a like message
// soon. Every other case is handed back, so Python alone sleeps, and finds dead or diverged peers.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>

namespace braidflow {

struct Token {
  static constexpr int64_t FREED = -1;
  int64_t slot, size, tag;

  // A peer may exit after its last send. If it is still needed, a read notices.
  void send(int pipe) const {
    while (write(pipe, this, sizeof(Token)) < 0 && errno == EINTR) continue;
  }
};

static void add_floats(float* total, const float* term, int64_t count) {
  using Eight [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
  int64_t at = 0;
  for (; at + 8 <= count; at += 8) *(Eight*)(total + at) += *(const Eight*)(term + at);
  for (; at < count; ++at) total[at] += term[at];
}

// Sends float32 data, reads tokens until one announces a message or the time is up, and adds that
// message if it has the same size and tag. Returns whether it has, and the tokens that are left.
static PyObject* swap_and_add(PyObject*, PyObject* args) {
  long long data, size, tag, slot, slot_bytes, outbox, inbox;
  int outgoing, incoming;
  double seconds;
  if (!PyArg_ParseTuple(args, "LLLLLLLiid", &data, &size, &tag, &slot, &slot_bytes, &outbox, &inbox,
                        &outgoing, &incoming, &seconds)) {
    return nullptr;
  }
  Token tokens[64];
  size_t count = 0;
  bool has_added = false;
  Py_BEGIN_ALLOW_THREADS;
  std::memcpy((char*)outbox + slot * slot_bytes, (char*)data, size);
  Token{slot, size, tag}.send(outgoing);
  auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  size_t freed = 0;  // The tokens before the first message.
  do {
    ssize_t bytes = read(incoming, tokens + count, sizeof(tokens) - count * sizeof(Token));
    if (bytes == 0) break;  // The peer has gone, or there is no room for more.
    if (bytes > 0) count += bytes / sizeof(Token);
    while (freed < count && tokens[freed].size == Token::FREED) ++freed;
  } while (freed == count && std::chrono::steady_clock::now() < end);
  if (Token* first = tokens + freed; freed < count && first->size == size && first->tag == tag) {
    add_floats((float*)data, (float*)(inbox + first->slot * slot_bytes), size / sizeof(float));
    Token{first->slot, Token::FREED, 0}.send(outgoing);
    std::memmove(first, first + 1, (--count - freed) * sizeof(Token));
    has_added = true;
  }
  Py_END_ALLOW_THREADS;
  PyObject* rest = PyBytes_FromStringAndSize((char*)tokens, count * sizeof(Token));
  return Py_BuildValue("ON", has_added ? Py_True : Py_False, rest);
}

}  // namespace braidflow
