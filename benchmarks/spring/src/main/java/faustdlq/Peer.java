package faustdlq;

import java.util.Map;
import java.util.function.Consumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.core.env.SimpleCommandLinePropertySource;
import org.springframework.kafka.annotation.EnableKafka;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaAdmin;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.retrytopic.DeadLetterPublishingRecovererFactory;
import org.springframework.kafka.retrytopic.RetryTopicConfigurationSupport;
import org.springframework.scheduling.concurrent.ThreadPoolTaskScheduler;

/** A Spring Kafka consumer with retry topics. Arguments are {@code --name=value}; {@code __init__.py} lists them. */
@Configuration
@EnableKafka
public class Peer extends RetryTopicConfigurationSupport {
    static void main(String[] arguments) {
        var context = new AnnotationConfigApplicationContext();
        context.getEnvironment().getPropertySources().addFirst(new SimpleCommandLinePropertySource(arguments));
        context.register(Peer.class, Orders.class);
        context.registerShutdownHook();
        context.refresh();
        IO.println("Listening.");
    }

    @Bean
    KafkaAdmin admin(@Value("${bootstrap}") String bootstrap) {
        return new KafkaAdmin(Map.of("bootstrap.servers", bootstrap));
    }

    @Bean
    KafkaTemplate<byte[], byte[]> kafkaTemplate(@Value("${bootstrap}") String bootstrap) {
        // Spring waits for each failed record to be acknowledged, so lingering would only add to that wait.
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap, "linger.ms", 0);
        return new KafkaTemplate<>(
                new DefaultKafkaProducerFactory<>(settings, new ByteArraySerializer(), new ByteArraySerializer()));
    }

    @Bean
    ConcurrentKafkaListenerContainerFactory<byte[], byte[]> kafkaListenerContainerFactory(
            @Value("${bootstrap}") String bootstrap) {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", bootstrap,
                "group.protocol", "consumer",
                "auto.offset.reset", "earliest",
                "isolation.level", "read_committed",
                "max.poll.records", 5000,
                "fetch.max.wait.ms", 50);
        var factory = new ConcurrentKafkaListenerContainerFactory<byte[], byte[]>();
        factory.setConsumerFactory(new DefaultKafkaConsumerFactory<>(
                settings, ByteArrayDeserializer::new, ByteArrayDeserializer::new));
        // A paused retry partition resumes only between polls.
        factory.getContainerProperties().setPollTimeout(50);
        return factory;
    }

    @Bean
    ThreadPoolTaskScheduler scheduler() {
        return new ThreadPoolTaskScheduler();
    }

    @Override
    protected void configureCustomizers(CustomizersConfigurer customizers) {
        // Seeking would fetch the rest of the batch again after every failure.
        customizers.customizeErrorHandler(handler -> handler.setSeekAfterError(false));
        // The retry topics have the source's partitions, so there is no need to look that up for every failure.
        customizers.customizeDeadLetterPublishingRecoverer(recoverer -> recoverer.setVerifyPartition(false));
    }

    @Override
    protected Consumer<DeadLetterPublishingRecovererFactory> configureDeadLetterPublishingContainerFactory() {
        return DeadLetterPublishingRecovererFactory::neverLogListenerException;
    }
}
