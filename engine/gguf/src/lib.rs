//! The GGUF file format: reader, writer, shards and block formats.
